"""Divides questions into those trained on and those held out."""

import hashlib
import logging

from adaroll_jax.checks import InputError, some_of
from adaroll_jax.tasks.layouts import Columns
from adaroll_jax.tasks.question import Question
from adaroll_jax.tasks.settings import Data
from adaroll_jax.tasks.sources import read_source, read_split

logger = logging.getLogger(__name__)

MOST_HELD_OUT = 0.2  # of a source that has no test split


def split_questions(data: Data) -> tuple[list[Question], list[Question]]:
    """The training questions and the held-out ones, which share no text.

    The split depends on the questions' text alone, so every seed and strategy gets the same one.
    """
    columns = Columns(data.question_column, data.answer_column)
    splits = read_source(data.source, columns)
    if "train" not in splits:
        raise InputError(f"Data.source {data.source!r} has no train split")
    reserved = splits.get("test")
    if data.eval_source is not None:
        reserved = read_split(data.eval_source, columns, split=None, prefer="test")

    if reserved:
        held_out = sample_of(reserved, data.eval_size)
    else:
        distinct = {_identity(question): question for question in splits["train"]}
        size = min(data.eval_size, int(MOST_HELD_OUT * len(distinct)))
        held_out = [distinct[identity] for identity in sorted(distinct)[:size]]

    barred = set(map(_identity, reserved or held_out))
    training = [question for question in splits["train"] if _identity(question) not in barred]
    if not training:
        raise InputError(
            "every question of Data.source is also held out, so none is left to train on. "
            "Give another Data.eval_source, or None to hold out a part of Data.source."
        )
    if reserved and len(training) < len(splits["train"]):
        shared = [question.origin for question in splits["train"] if _identity(question) in barred]
        logger.warning(
            "Left out %d training questions that are also held out: %s",
            len(shared),
            some_of(shared),
        )
    return training, held_out


def sample_of(questions: list[Question], size: int) -> list[Question]:
    """The same ones whatever the seed and the order of the rows."""
    return sorted(questions, key=_identity)[:size]


def _identity(question: Question) -> bytes:
    """Equal for texts that differ only in spacing or case, and in no meaningful order."""
    return hashlib.sha256("".join(question.text.casefold().split()).encode()).digest()
