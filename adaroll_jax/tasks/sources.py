"""Turns a source (a file, a hub name, "arithmetic") into questions."""

import logging
import re
from collections.abc import Iterable
from numbers import Number
from typing import Any

from adaroll_jax.checks import InputError, first_line, some_of, user_path
from adaroll_jax.tasks.arithmetic import arithmetic_questions
from adaroll_jax.tasks.question import Question
from adaroll_jax.tasks.rows import Rows, dataset_rows, file_rows, is_given
from adaroll_jax.tasks.settings import ARITHMETIC

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?")
_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".gz"}


def read_source(source: str) -> dict[str, list[Question]]:
    """The questions of each split. A file's one split is named "train"."""
    if source == ARITHMETIC:
        return {"train": arithmetic_questions()}
    path = user_path(source)
    if path.is_file():
        return {"train": _questions(file_rows(path, ["question"], ["answer"]), source)}
    name, _, subset = source.partition(":")
    if (folder := user_path(name)).is_dir():
        name = str(folder.resolve())
    elif path.suffix.lower() in _DATA_SUFFIXES or not _HUB_NAME.fullmatch(source):
        raise InputError(f"there is no file {source!r} (looked for {path.absolute()})")
    return {
        split: _questions(dataset_rows(rows, f"{source} {split}"), f"{source} {split}")
        for split, rows in _hub_splits(name, subset or None).items()
        if split in ("train", "test")
    }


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
    if not is_given(value):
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
