"""Turns a source's rows into questions, as its rewards need them."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from adaroll_jax.base.errors import InputError, check_name, some_of, warn_of
from adaroll_jax.data.arithmetic import arithmetic_rows
from adaroll_jax.data.cells import check_is_row
from adaroll_jax.data.doubts import with_doubts_named
from adaroll_jax.data.files.json_rows import with_numbers
from adaroll_jax.data.files.rows import Rows, column_name
from adaroll_jax.data.layouts import Columns, Read, read_question
from adaroll_jax.data.question import Question
from adaroll_jax.data.settings import ARITHMETIC, QUESTION, Data
from adaroll_jax.data.sources import Source, Split, open_splits
from adaroll_jax.model.settings import TEXT_VERSION
from adaroll_jax.rewards.scoring import Rewards

logger = logging.getLogger(__name__)


def read_source(
    source: Source,
    data: Data | None = None,
    rewards: Rewards | None = None,
    name: str = "data",
    text_version: int = TEXT_VERSION,
) -> dict[str, list[Question]]:
    """The questions of each split. Without `rewards`, they are read for the maths grader."""
    data, rewards = data or Data(), rewards if rewards and rewards.reads_rows else None
    if isinstance(source, str) and source == ARITHMETIC:
        own = Columns(replace(data, question_column=None, answer_column=None), text_version)
        questions = _questions(Split(source, arithmetic_rows()), own, rewards)
        return {"train": [replace(x, is_tinys=True) for x in questions]}
    columns = Columns(data, text_version)
    needed = 2 if not rewards else 0 if rewards.environment else 1
    splits = open_splits(source, columns.header_names()[:needed], name, data.encoding)
    return {split: _questions(rows, columns, rewards) for split, rows in splits.items()}


def read_split(
    source: Source,
    data: Data,
    rewards: Rewards | None = None,
    *,
    prefer: str,
    split: str | None = None,
    name: str = "data",
    text_version: int = TEXT_VERSION,
) -> list[Question]:
    """`split`, or else the preferred one if the source has it, or else its only one."""
    splits = read_source(source, data, rewards, name, text_version)
    if not splits:
        raise InputError(f"{source!r} has no train or test split")
    if split is not None:
        check_name(f"a split of {source!s:.80}", split, splits)
    return splits.get(split or prefer) or next(iter(splits.values()))


def _questions(split: Split, columns: Columns, rewards: Rewards | None) -> list[Question]:
    for_the_grader = (x.question for x in with_doubts_named(_read(split.rows, columns), columns))
    questions, empty = [], []
    for question in _for_rewards(split, columns, rewards) if rewards else for_the_grader:
        if question.text.strip() and (question.answer or not question.needs_answer):
            questions.append(question)
        else:  # it would look like the hardest question, and soak up rollouts
            empty.append(question.origin)
    warn_of(empty, "Left out %d rows with an empty question or answer")
    if not questions:
        raise InputError(f"{split.name} holds no row with both a question and an answer")
    started = [question.origin for question in questions if question.started_reply]
    warn_of(started, "The model continues the last reply of %d rows")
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


def _read(rows: Rows, columns: Columns) -> Iterator[Read]:
    first_use: dict[str, str] = {}
    for number, (origin, row) in enumerate(rows):
        read = read_question(row, origin, number, columns)
        first_use.setdefault(read.answer_column, origin)
        yield read
    if len(first_use) > 1:
        uses = [f"{column!r} from {origin}" for column, origin in first_use.items()]
        logger.warning("The answers come from several columns: %s", some_of(uses))


def _for_rewards(split: Split, columns: Columns, rewards: Rewards) -> Iterator[Question]:
    """Each question keeps its row. It needs an answer only if a reward is given one."""
    rows = list(split.rows)
    for origin, row in rows:
        check_is_row(row, origin)
    names = {name for _, row in rows for name in row}
    reason = rewards.why_answers_are_needed(names, from_file=split.from_file)
    asked, data, environment = rows, columns.data, rewards.environment
    if environment:  # its prompt is read as if it were the row's
        if QUESTION not in data.prompt:
            raise InputError(f"Data.prompt must hold {QUESTION}, for the environment's prompt")
        asked, data = [], replace(data, question_column="prompt")
        for origin, row in rows:
            opening = environment.prompt_for(with_numbers(row) if split.from_file else row, origin)
            others = {key: x for key, x in row.items() if column_name(str(key)) != "prompt"}
            asked.append((origin, {**others, "prompt": opening}))
    columns = replace(columns, data=data, for_a_reward=True, needs_answer=bool(reason))
    reads = _read(asked, columns)
    try:
        found = list(with_doubts_named(reads, columns) if rewards.has_maths_grader else reads)
    except InputError as error:
        raise InputError(f"{error} {reason}".strip()) from None
    for read, (_, row) in zip(found, rows, strict=True):
        row, prompt = with_numbers([row, read.cell]) if split.from_file else (row, read.cell)
        kept = {"row": row, "prompt": prompt, "from_file": split.from_file}
        yield replace(
            read.question, **kept, needs_answer=bool(reason), is_episode=bool(environment)
        )
