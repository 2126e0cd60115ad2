"""The rows of a source: a file, a hub name, or rows in memory."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.paths import plainly_named, user_path
from adaroll_jax.base.references import import_named, is_reference
from adaroll_jax.data.files.rows import Rows, arrow_row, checked, dataset_rows, file_rows
from adaroll_jax.data.settings import RowSettings

# A name as `Data.source` takes it, rows, or a mapping from "train" and "test" to rows.
Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Mapping[str, Any]

PYTHON = "python:"
MOST_ROWS = 10_000_000  # in memory; an endless generator is refused here
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?")
_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".gz"}


class Split(NamedTuple):
    """The rows of a file, or of one split of a data set."""

    name: str  # for messages
    rows: Rows
    from_file: bool = True


def open_splits(
    source: Source, headers: Sequence[Sequence[str]], name: str, data: RowSettings
) -> dict[str, Split]:
    """A file's one split is "train". `headers` are `file_rows`'s; `name` is for messages."""
    if not isinstance(source, str | os.PathLike):
        return _memory_splits(source, name)
    source = os.fspath(source)
    if source.startswith(PYTHON) and is_reference(reference := source.removeprefix(PYTHON)):
        found = import_named("the source", reference)
        return _memory_splits(found() if callable(found) else found, reference)
    path = user_path(source)
    if path.is_file():
        rows = file_rows(path, *headers, encoding=data.encoding, as_written=data.as_written)
        return {"train": Split(source, rows)}
    name, _, subset = source.partition(":")
    if path.is_dir():
        name, subset = source, ""
    is_local = user_path(name).is_dir()
    if not is_local and (path.suffix.lower() in _DATA_SUFFIXES or not _HUB_NAME.fullmatch(source)):
        raise InputError(f"there is no file {source!r} (looked for {path.absolute()})")
    with plainly_named(user_path(name)) if is_local else contextlib.nullcontext(name) as plain:
        splits = _hub_splits(str(plain), subset or None, source)
    if not splits.keys() & {"train", "test"}:
        raise InputError(
            f"{source!r} has no train or test split, but only {', '.join(splits)}. Load the one "
            "that you want with `datasets`, and pass it in Python or as a file."
        )
    return {
        split: Split(f"{source} {split}", dataset_rows(rows, f"{source} {split}"))
        for split, rows in splits.items()
        if split in ("train", "test")
    }


def _memory_splits(rows: Any, name: str) -> dict[str, Split]:
    if isinstance(rows, Mapping) and (splits := [x for x in ("train", "test") if x in rows]):
        return {split: _memory_split(rows[split], f"{name} {split}") for split in splits}
    return {"train": _memory_split(rows, name)}


def _memory_split(rows: Any, name: str) -> Split:
    if isinstance(rows, Mapping | str) or hasattr(rows, "columns") or not hasattr(rows, "__iter__"):
        raise InputError(
            f"{name} must be a list of dicts or a datasets.Dataset, not a {type(rows).__name__}. "
            'A pandas table gives such a list with to_dict("records").'
        )
    features = getattr(rows, "features", None)
    held = [arrow_row(row, features) for row in itertools.islice(rows, MOST_ROWS + 1)]
    if len(held) > MOST_ROWS:
        raise InputError(f"{name} has more than {MOST_ROWS:,} rows, which is the limit")
    numbered = ((f"{name} row {number}", row) for number, row in enumerate(held, start=1))
    return Split(name, checked(numbered), from_file=False)


def _hub_splits(name: str, subset: str | None, source: str) -> dict[str, Iterable[Any]]:
    import datasets

    try:
        # GSM8K has two subsets and no default.
        if subset is None and "main" in datasets.get_dataset_config_names(name):
            subset = "main"
        return datasets.load_dataset(name, subset)
    except Exception as error:  # from datasets, the hub or its HTTP client
        raise InputError(
            f"{source!r} is not a file, and did not load as a data set ({first_line(error)}). "
            "Check the name and the connection, or give a file."
        ) from None
