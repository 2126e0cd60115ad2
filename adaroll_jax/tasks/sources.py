"""Turns a source (a file, a hub name, "arithmetic") into questions."""

import dataclasses
import logging
import re
from collections.abc import Iterable
from typing import Any

from adaroll_jax.checks import InputError, check_name, first_line, some_of, user_path
from adaroll_jax.tasks.arithmetic import arithmetic_questions
from adaroll_jax.tasks.files.rows import Rows, dataset_rows, file_rows
from adaroll_jax.tasks.layouts import Columns, read_question
from adaroll_jax.tasks.maths.boxes import last_boxed
from adaroll_jax.tasks.question import Question
from adaroll_jax.tasks.settings import ARITHMETIC

logger = logging.getLogger(__name__)

USUAL_COLUMNS = Columns()
MOST_WORDS_IN_AN_ANSWER = 6
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?")
_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".gz"}


def read_source(source: str, columns: Columns = USUAL_COLUMNS) -> dict[str, list[Question]]:
    """The questions of each split. A file's one split is named "train"."""
    if source == ARITHMETIC:
        numbered = enumerate(arithmetic_questions())
        return {"train": [dataclasses.replace(q, number=n) for n, q in numbered]}
    path = user_path(source)
    if path.is_file():
        return {"train": _questions(file_rows(path, *columns.header_names()), source, columns)}
    name, _, subset = source.partition(":")
    if (folder := user_path(name)).is_dir():
        name = str(folder.resolve())
    elif path.suffix.lower() in _DATA_SUFFIXES or not _HUB_NAME.fullmatch(source):
        raise InputError(f"there is no file {source!r} (looked for {path.absolute()})")
    return {
        split: _questions(dataset_rows(rows, f"{source} {split}"), f"{source} {split}", columns)
        for split, rows in _hub_splits(name, subset or None).items()
        if split in ("train", "test")
    }


def read_split(source: str, columns: Columns, split: str | None, prefer: str) -> list[Question]:
    """`split`, or else the preferred one if the source has it, or else its only one."""
    splits = read_source(source, columns)
    if not splits:
        raise InputError(f"{source!r} has no train or test split")
    if split is not None:
        check_name(f"a split of {source}", split, splits)
    return splits.get(split or prefer) or next(iter(splits.values()))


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


def _questions(rows: Rows, name: str, columns: Columns) -> list[Question]:
    questions, empty, first_use = [], [], dict[str, str]()
    for number, (origin, row) in enumerate(rows):
        question, column = read_question(row, origin, number, columns)
        first_use.setdefault(column, origin)
        if question.text and question.answer:
            questions.append(question)
        else:  # it would look like the hardest question, and soak up rollouts
            empty.append(origin)
    if empty:
        logger.warning(
            "Left out %d rows with an empty question or answer: %s", len(empty), some_of(empty)
        )
    if len(first_use) > 1:
        uses = [f"{column!r} from {origin}" for column, origin in first_use.items()]
        logger.warning("The answers come from several columns: %s", some_of(uses))
    if doubtful := [q.origin for q in questions if _may_never_match(q.answer)]:
        logger.warning(
            "%d answers read like working or like broken LaTeX, and may never be matched: %s",
            *(len(doubtful), some_of(doubtful)),
        )
    if not questions:
        raise InputError(f"{name} holds no row with both a question and an answer")
    return questions


def _may_never_match(answer: str) -> bool:
    if (boxed := last_boxed(answer)) is not None:
        return not boxed
    words = re.findall(r"(?<!\S)[^\W\d_]{2,}+(?!\S)", answer)
    return len(words) > MOST_WORDS_IN_AN_ANSWER or last_boxed(rf"\boxed{{{answer}}}") != answer
