"""The rows of a data file, in any of the formats that are read."""

import functools
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.paths import plainly_named, read_text
from adaroll_jax.data.files.csv_rows import csv_rows
from adaroll_jax.data.files.json_rows import json_rows

Rows = Iterable[tuple[str, Any]]  # where each row stands, and the row
OTHER_ENCODING = (
    "Save it as UTF-8, or name its encoding in Data.encoding or with --encoding. "
    "Excel on Windows often writes cp1252."
)


class ArrowRow(dict[str, Any]):
    """A row of a data set. Its objects have each key that any object in their column has."""

    features: Any

    def unpadded(self) -> dict[str, Any]:
        """Its lists, such as of messages, without the nulls for keys that an object never had."""
        lists = (key for key, x in self.items() if isinstance(x, list))
        return self | {key: _unpadded(self[key], self.features[key]) for key in lists}


def file_rows(
    path: Path, *columns: Sequence[str], encoding: str | None = None, as_written: bool = False
) -> Rows:
    """`columns` gives the names that each needed column may have, by which a header is found."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet_rows(path)
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt"):
        raise InputError(f"{path} must be a .jsonl, .json, .csv, .tsv or .parquet file")

    def has_columns(names: Iterable[str], needed: Sequence[Sequence[str]] = columns) -> bool:
        return all(set(map(column_name, names)).intersection(usual) for usual in needed)

    if "json" in suffix:  # which is Unicode by definition
        return checked(json_rows(read_text(path), path, lambda x: has_columns(x, columns[:1])))
    text = read_text(path, encoding, OTHER_ENCODING)
    wanted = " and ".join(repr(names[0]) for names in columns)
    return csv_rows(text, path, has_columns, wanted, as_written)


def checked(rows: Rows) -> Rows:
    for origin, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(f"{origin} must be an object with named columns, not {row!r:.60}")
        yield origin, row


@functools.lru_cache(maxsize=1024)
def column_name(written: str) -> str:
    """Without regard to letter case or spacing."""
    return re.sub(r"[\s_-]+", "_", written.strip().lower())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    is_nan = isinstance(value, Number) and value != value
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")  # pandas' gaps


def dataset_rows(dataset: Any, name: str) -> Iterator[tuple[str, Any]]:
    features = dataset.features
    for number, row in enumerate(dataset, start=1):
        yield f"{name} row {number}", arrow_row(_as_stored(row, features), features)


def arrow_row(row: Any, features: Any) -> Any:
    """A data set whose rows pass through a function may give others than its features describe."""
    if not (isinstance(row, dict) and isinstance(features, dict) and row.keys() <= features.keys()):
        return row
    marked = ArrowRow(row)
    marked.features = features
    return marked


def _unpadded(value: Any, kind: Any) -> Any:
    if isinstance(value, dict) and isinstance(kind, dict):
        return {key: _unpadded(x, kind.get(key)) for key, x in value.items() if x is not None}
    if isinstance(value, list):
        return [_unpadded(item, getattr(kind, "feature", None)) for item in value]
    return value


def _as_stored(value: Any, kind: Any) -> Any:
    """Widened to Python's float, a float32's 0.1 would read 0.10000000149011612."""
    if isinstance(value, dict) and isinstance(kind, dict):
        return {key: _as_stored(item, kind[key]) for key, item in value.items()}
    is_narrow = isinstance(value, float) and getattr(kind, "dtype", "") == "float32"
    return np.float32(value) if is_narrow else value


def _parquet_rows(path: Path) -> Rows:
    import datasets  # slow to import, and most runs need none of it

    with tempfile.TemporaryDirectory() as cache, plainly_named(path) as link:
        try:
            rows = datasets.Dataset.from_parquet(str(link), cache_dir=cache, keep_in_memory=True)
        except Exception as error:  # from pyarrow, or wrapped by datasets
            raise InputError(f"{path} is not readable Parquet: {first_line(error)}") from None
    return dataset_rows(rows, path.name)
