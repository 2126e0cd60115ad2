"""Turns a source (a file, a hub name, "arithmetic") into questions."""

import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from adaroll_jax.checks import InputError, first_line, user_path
from adaroll_jax.tasks.arithmetic import arithmetic_questions
from adaroll_jax.tasks.json_rows import json_rows
from adaroll_jax.tasks.question import Question
from adaroll_jax.tasks.settings import ARITHMETIC

logger = logging.getLogger(__name__)

Rows = Iterable[tuple[str, Any]]  # where each row stands, and the row

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?")
_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".gz"}


def read_source(source: str) -> dict[str, list[Question]]:
    """The questions of each split. A file's one split is named "train"."""
    if source == ARITHMETIC:
        return {"train": arithmetic_questions()}
    path = user_path(source)
    if path.is_file():
        try:
            return {"train": _questions(_file_rows(path), source)}
        except OSError as error:
            raise InputError(f"{source} cannot be read: {error.strerror}") from None
    name, _, subset = source.partition(":")
    if (folder := user_path(name)).is_dir():
        name = str(folder.resolve())
    elif path.suffix.lower() in _DATA_SUFFIXES or not _HUB_NAME.fullmatch(source):
        raise InputError(f"there is no file {source!r} (looked for {path.absolute()})")
    return {
        split: _questions(_numbered(rows, f"{source} {split}"), f"{source} {split}")
        for split, rows in _hub_splits(name, subset or None).items()
        if split in ("train", "test")
    }


def _file_rows(path: Path) -> Rows:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return json_rows(path)
    if path.suffix.lower() != ".parquet":
        raise InputError(f"{path} must be a .jsonl, .json or .parquet file")
    import datasets  # slow to import, and most runs need none of it

    with tempfile.TemporaryDirectory() as cache:
        # A link keeps brackets and stars in the file's name from being read as a pattern.
        link = Path(cache, "rows.parquet")
        link.symlink_to(path.resolve())
        try:
            rows = datasets.Dataset.from_parquet(str(link), cache_dir=cache, keep_in_memory=True)
        except Exception as error:  # from pyarrow, or wrapped by datasets
            raise InputError(f"{path} is not readable Parquet: {first_line(error)}") from None
    return _numbered(rows, path.name)


def _hub_splits(name: str, subset: str | None) -> dict[str, Iterable[Any]]:
    import datasets

    try:
        # GSM8K has two subsets and no default.
        if subset is None and "main" in datasets.get_dataset_config_names(name):
            subset = "main"
        return datasets.load_dataset(name, subset)
    except Exception as error:  # from datasets, the hub or its HTTP client
        raise InputError(
            f"{name!r} is not a file, and did not load as a data set ({first_line(error)}). "
            "Check the name and the connection, or give a file."
        ) from None


def _numbered(dataset: Any, name: str) -> Iterator[tuple[str, Any]]:
    # Widened to Python's float, a float32's 0.1 would read 0.10000000149011612.
    narrow = [k for k, kind in dataset.features.items() if getattr(kind, "dtype", "") == "float32"]
    for number, row in enumerate(dataset, start=1):
        as_stored = {key: str(np.float32(row[key])) for key in narrow if _is_given(row[key])}
        yield f"{name} row {number}", row | as_stored


def _is_given(value: Any) -> bool:
    return value is not None and value == value  # a missing number is NaN


def _questions(rows: Rows, name: str) -> list[Question]:
    questions, empty = [], []
    for origin, row in rows:
        text = _field(row, "question", origin)
        answer = _field(row, "answer", origin).rpartition("####")[2].strip()
        if text and answer:
            questions.append(Question(text, answer, origin))
        else:  # it would look like the hardest question, and soak up rollouts
            empty.append(origin)
    if empty:
        logger.warning(
            "Left out %d rows with an empty question or answer: %s", len(empty), some_of(empty)
        )
    if not questions:
        raise InputError(f"{name} holds no row with both a question and an answer")
    return questions


def _field(row: Any, name: str, origin: str) -> str:
    if not isinstance(row, dict):
        raise InputError(f"{origin} must be an object with 'question' and 'answer'")
    values = [value for key, value in row.items() if key.strip().lower() == name]
    if len(values) != 1:
        raise InputError(
            f"{origin} must have one {name!r} field; it has {', '.join(row) or 'none'}"
        )
    (value,) = values
    if not _is_given(value):
        return ""
    if not isinstance(value, str | Number) or (isinstance(value, float) and abs(value) >= 2**53):
        raise InputError(
            f"{origin}: {name!r} must be text or an exact number, but was read as the "
            f"{type(value).__name__} {str(value)[:40]}. Store it as text in a .jsonl file, and "
            "give that file as the source."
        )
    text = str(value).strip()
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{origin}: {name!r} holds half of a Unicode surrogate pair")
    return text


def some_of(origins: list[str]) -> str:
    """The first few, for a warning."""
    return ", ".join(origins[:5]) + (", …" if len(origins) > 5 else "")
