"""Turns a source's rows into questions, as its rewards need them."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from adaroll_jax.base.errors import InputError, check_name, warn_of
from adaroll_jax.data.arithmetic import arithmetic_rows
from adaroll_jax.data.cells import find
from adaroll_jax.data.checks import Read
from adaroll_jax.data.files.json_rows import with_numbers
from adaroll_jax.data.files.rows import Rows, column_name
from adaroll_jax.data.layouts import QUESTION_NAMES
from adaroll_jax.data.question import Question
from adaroll_jax.data.reader import Reader, read_prompt
from adaroll_jax.data.settings import ARITHMETIC, QUESTION, RowSettings
from adaroll_jax.data.sources import Source, Split, open_splits
from adaroll_jax.rewards.scoring import Rewards
from adaroll_jax.tasks.settings import Data

UNTITLED = "(a row with no question)"


def read_source(
    source: Source,
    data: Data | Reader | None = None,
    rewards: Rewards | None = None,
    name: str = "data",
) -> dict[str, list[Question]]:
    """The questions of each split. Without `rewards`, they are read for the maths grader."""
    reader = data if isinstance(data, Reader) else Reader(data or Data())
    rewards = rewards if rewards and (rewards.reads_rows or rewards.only_report) else None
    if isinstance(source, str) and source == ARITHMETIC:
        own = replace(reader, data=replace(reader.data, question_column=None, answer_column=None))
        questions = _questions(Split(source, arithmetic_rows()), own, rewards)
        return {"train": [replace(x, may_be_scraps=True) for x in questions]}
    needed = 2 if not rewards else 0 if rewards.environment or rewards.has_agent else 1
    splits = open_splits(source, reader.header_names()[:needed], name, reader.data)
    return {split: _questions(rows, reader, rewards) for split, rows in splits.items()}


def read_split(
    source: Source,
    data: Data | Reader,
    rewards: Rewards | None = None,
    *,
    prefer: str,
    split: str | None = None,
    name: str = "data",
) -> list[Question]:
    """`split`, or else the preferred one if the source has it, or else its only one."""
    splits = read_source(source, data, rewards, name)
    if split is not None:
        check_name(f"a split of {source!s:.80}", split, splits)
    return splits.get(split or prefer) or next(iter(splits.values()))


def _questions(split: Split, reader: Reader, rewards: Rewards | None) -> list[Question]:
    if rewards:
        found = _for_rewards(split, reader, rewards)
    else:
        found = [question for question, _ in _read(split.rows, reader)]
    # An empty one would look like the hardest question, and soak up rollouts.
    questions = [question for question in found if _is_whole(question)]
    empty = [question.origin for question in found if not _is_whole(question)]
    warn_of(empty, "Left out %d rows with an empty question or answer")
    if not questions:
        raise InputError(f"{split.name} holds no row with both a question and an answer")
    if rewards:
        rewards.check_rows(questions)
    return questions


def _is_whole(question: Question) -> bool:
    return bool(question.text.strip() and (question.answer or not question.needs_answer))


def _read(rows: Rows, reader: Reader) -> list[tuple[Question, Read]]:
    found = [reader.read(row, origin, number) for number, (origin, row) in enumerate(rows)]
    reader.check([read for question, read in found if _is_whole(question)])
    return found


def _for_rewards(split: Split, reader: Reader, rewards: Rewards) -> list[Question]:
    """Each question keeps its row. It needs an answer only if a reward is given one."""
    rows = list(split.rows)
    names = {name for _, row in rows for name in row}
    reason = rewards.why_answers_are_needed(names, from_file=split.from_file)
    asked, data, environment = rows, reader.data, rewards.environment
    prompt_for = environment.prompt_for if environment else None
    if rewards.has_agent:
        prompt_for, data = partial(_title, data), replace(data, prompt=QUESTION)
    if prompt_for:  # its prompt is read as if it were the row's
        if QUESTION not in data.prompt:
            raise InputError(f"Data.prompt must hold {QUESTION}, for the environment's prompt")
        asked, data = [], replace(data, question_column="prompt")
        for origin, row in rows:
            opening = prompt_for(with_numbers(row) if split.from_file else row, origin)
            others = {key: x for key, x in row.items() if column_name(str(key)) != "prompt"}
            asked.append((origin, {**others, "prompt": opening}))
    reader = replace(
        reader,
        data=data,
        needs_answer=bool(reason),
        for_a_reward=True,
        is_read_by_a_reward=lambda column: any(x.may_read(column) for x in rewards.signatures),
        for_the_grader=rewards.has_maths_grader or rewards.grades_answers,
        for_an_environment=bool(prompt_for),
    )
    try:
        found = _read(asked, reader)
    except InputError as error:
        raise InputError(f"{error} {reason}".strip()) from None
    questions = []
    for (question, read), (_, row) in zip(found, rows, strict=True):
        prompt = read.chat.cell
        row, prompt = with_numbers([row, prompt]) if split.from_file else (row, prompt)
        kept = {"row": row, "prompt": prompt, "from_file": split.from_file}
        questions.append(replace(question, **kept, is_episode=bool(prompt_for)))
    return questions


def _title(data: RowSettings, row: Mapping[str, Any], origin: str) -> Any:
    """An agent writes its own prompts, so a row's question is only for the logs and the rewards."""
    with contextlib.suppress(InputError):
        _, asked = find(row, data.question_column, QUESTION_NAMES, origin, "question")
        read_prompt(asked, origin, data)
        return asked
    return UNTITLED
