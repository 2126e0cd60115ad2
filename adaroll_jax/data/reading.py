"""Turns a source's rows into questions, as its rewards need them."""

import dataclasses
import logging
from collections.abc import Iterator

from adaroll_jax.base.errors import InputError, check_name, some_of
from adaroll_jax.data.arithmetic import arithmetic_rows
from adaroll_jax.data.cells import check_is_row
from adaroll_jax.data.doubts import Doubts, has_no_real_answer, refuse_ambiguity
from adaroll_jax.data.files.json_rows import with_numbers
from adaroll_jax.data.files.rows import column_name
from adaroll_jax.data.layouts import (
    PROMPT_NAMES,
    QUESTION_NAMES,
    Columns,
    Read,
    read_prompt,
    read_question,
)
from adaroll_jax.data.question import Question
from adaroll_jax.data.settings import ARITHMETIC, QUESTION
from adaroll_jax.data.sources import Source, Split, open_splits
from adaroll_jax.rewards.scoring import Rewards

logger = logging.getLogger(__name__)

USUAL_COLUMNS = Columns()


def read_source(
    source: Source,
    columns: Columns = USUAL_COLUMNS,
    rewards: Rewards | None = None,
    name: str = "data",
) -> dict[str, list[Question]]:
    """The questions of each split. Without `rewards`, they are read for the maths grader."""
    if isinstance(source, str) and source == ARITHMETIC:
        own = dataclasses.replace(columns, question=None, answer=None)
        questions = _questions(Split(source, arithmetic_rows()), own, rewards)
        return {"train": [dataclasses.replace(x, is_tinys=True) for x in questions]}
    needed = 2 if not (rewards and rewards.reads_rows) else 0 if rewards.environment else 1
    headers = columns.header_names()[:needed]
    splits = open_splits(source, headers, name, columns.encoding)
    return {split: _questions(rows, columns, rewards) for split, rows in splits.items()}


def read_split(
    source: Source,
    columns: Columns,
    rewards: Rewards | None = None,
    *,
    prefer: str,
    split: str | None = None,
    name: str = "data",
) -> list[Question]:
    """`split`, or else the preferred one if the source has it, or else its only one."""
    splits = read_source(source, columns, rewards, name)
    if not splits:
        raise InputError(f"{source!r} has no train or test split")
    if split is not None:
        check_name(f"a split of {source!s:.80}", split, splits)
    return splits.get(split or prefer) or next(iter(splits.values()))


def _questions(split: Split, columns: Columns, rewards: Rewards | None) -> list[Question]:
    read = _for_rewards(split, columns, rewards) if rewards and rewards.reads_rows else None
    questions, empty = [], []
    for question in read or (x.question for x in _with_answers(split, columns, Doubts())):
        if question.text.strip() and (question.answer or not question.needs_answer):
            questions.append(question)
        else:  # it would look like the hardest question, and soak up rollouts
            empty.append(question.origin)
    if empty:
        logger.warning(
            "Left out %d rows with an empty question or answer: %s", len(empty), some_of(empty)
        )
    if not questions:
        raise InputError(f"{split.name} holds no row with both a question and an answer")
    if started := [question.origin for question in questions if question.started_reply]:
        logger.warning(
            "The model continues the last reply of %d rows: %s", len(started), some_of(started)
        )
    if rewards:
        rewards.check_rows(questions)
    for name in columns.named_in_prompt:
        lacking = [q.origin for q in questions if name not in dict(q.fields)]
        if 0 < len(lacking) < len(questions):
            raise InputError(f"Data.prompt names {{{name}}}, which {some_of(lacking)} lack")
        if lacking and len(name) > 1:  # one letter is likely to be LaTeX
            logger.warning(
                "{%s} stays as it is in Data.prompt: it is not a column, or it is the answer.", name
            )
    return questions


def _with_answers(
    split: Split, columns: Columns, doubts: Doubts | None, usual: list[list[str]] = QUESTION_NAMES
) -> Iterator[Read]:
    first_use: dict[str, str] = {}
    for number, (origin, row) in enumerate(split.rows):
        read = read_question(row, origin, number, columns, usual)
        first_use.setdefault(read.answer_column, origin)
        if doubts and columns.text_version > 2 and read.question.answer:
            refuse_ambiguity(read, row, is_named=bool(columns.answer))
        if doubts:
            doubts.add(read, row)
        if doubts and columns.text_version > 2 and has_no_real_answer(read, row):
            read = read._replace(question=dataclasses.replace(read.question, answer=""))
        yield read
    if len(first_use) > 1:
        uses = [f"{column!r} from {origin}" for column, origin in first_use.items()]
        logger.warning("The answers come from several columns: %s", some_of(uses))
    if doubts:
        doubts.warn()


def _for_rewards(split: Split, columns: Columns, rewards: Rewards) -> Iterator[Question]:
    """Each question keeps its row. It needs an answer only if a reward is given one."""
    rows = list(split.rows)
    for origin, row in rows:
        check_is_row(row, origin)
    names = {name for _, row in rows for name in row}
    reason = rewards.why_answers_are_needed(names, from_file=split.from_file)
    doubts = Doubts() if rewards.has_maths_grader else None
    usual = QUESTION_NAMES if columns.question_first else PROMPT_NAMES
    asked, environment = rows, rewards.environment
    if environment:  # its prompt is read as if it were the row's
        if QUESTION not in columns.prompt:
            raise InputError(f"Data.prompt must hold {QUESTION}, for the environment's prompt")
        columns, asked = dataclasses.replace(columns, question="prompt"), []
        for origin, row in rows:
            opening = environment.prompt_for(with_numbers(row) if split.from_file else row, origin)
            others = {key: x for key, x in row.items() if column_name(str(key)) != "prompt"}
            asked.append((origin, {**others, "prompt": opening}))
    try:
        found = (
            list(_with_answers(split._replace(rows=asked), columns, doubts, usual))
            if reason
            else [read_prompt(row, origin, n, columns) for n, (origin, row) in enumerate(asked)]
        )
    except InputError as error:
        raise InputError(f"{error} {reason}".strip()) from None
    for read, (_, row) in zip(found, rows, strict=True):
        row, prompt = with_numbers([row, read.cell]) if split.from_file else (row, read.cell)
        kept = {"row": row, "prompt": prompt, "from_file": split.from_file}
        yield dataclasses.replace(
            read.question, **kept, needs_answer=bool(reason), is_episode=bool(environment)
        )
