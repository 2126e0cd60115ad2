"""Divides questions into those trained on and those held out."""

import collections
import hashlib
import logging
from collections.abc import Mapping
from typing import Any

from adaroll_jax.base.errors import InputError, some_of
from adaroll_jax.data.layouts import Columns
from adaroll_jax.data.question import Question
from adaroll_jax.data.reading import read_source, read_split
from adaroll_jax.data.settings import Data
from adaroll_jax.data.sources import Source
from adaroll_jax.data.task import as_json
from adaroll_jax.model.settings import TEXT_VERSION
from adaroll_jax.rewards.scoring import Rewards

logger = logging.getLogger(__name__)

MOST_HELD_OUT = 0.2  # of a source that has no test split
UNNAMED = ""  # the name of a run's only held-out set


def split_questions(
    data: Data,
    rewards: Rewards | None = None,
    source: Source | None = None,
    eval_source: Source | None = None,
    text_version: int = TEXT_VERSION,
) -> tuple[list[Question], dict[str, list[Question]]]:
    """The training questions, and the sets of held-out ones by name. Sources replace `data`'s.

    The split depends on the questions' text alone, so every seed and strategy gets the same one.
    """
    columns, identity = (
        Columns.of(data, text_version),
        _identity if text_version > 1 else _last_turn,
    )
    splits = read_source(data.source if source is None else source, columns, rewards)
    if "train" not in splits:
        raise InputError(f"Data.source {data.source!r} has no train split")
    offered = splits["train"]
    reserved = {
        name: read_split(x, columns, rewards, prefer="test", name=name or "eval_data")
        for name, x in _by_name(data.eval_source if eval_source is None else eval_source).items()
    }
    if not reserved and "test" not in splits:
        distinct = {identity(question): question for question in offered}
        size = min(data.eval_size, int(MOST_HELD_OUT * len(distinct)))
        held_out = {key: distinct[key] for key in sorted(distinct)[:size]}
        training = [question for question in offered if identity(question) not in held_out]
        return training, {UNNAMED: list(held_out.values())}

    reserved = reserved or {UNNAMED: splits["test"]}
    sets = {
        name: sample_of(without_repeats(x), data.eval_size)
        if text_version > 1
        else sorted(x, key=_last_turn)[: data.eval_size]
        for name, x in reserved.items()
    }
    barred = {identity(question) for questions in reserved.values() for question in questions}
    shared = [question.origin for question in offered if identity(question) in barred]
    if len(shared) == len(offered):
        if eval_source is None:
            raise InputError(
                "every question of Data.source is also held out, so none is left to train on. "
                "Give another Data.eval_source, or None to hold out a part of Data.source."
            )
        logger.warning("eval_data holds every training question, so its figures are not held out.")
        return offered, sets
    if shared:
        logger.warning(
            "Left out %d training questions that are also held out: %s",
            *(len(shared), some_of(shared)),
        )
    return [question for question in offered if identity(question) not in barred], sets


def _by_name(sources: Source | None) -> Mapping[str, Source]:
    if not isinstance(sources, Mapping):
        return {} if sources is None else {UNNAMED: sources}
    if not sources or not all(isinstance(name, str) and name for name in sources):
        raise InputError("eval_data must be rows, or a dict that gives each set of rows a name")
    return sources


def without_repeats(questions: list[Question]) -> list[Question]:
    """Some evaluation files hold each question many times, in place of a number of samples."""
    first: dict[tuple[bytes, str], Question] = {}
    for q in questions:
        first.setdefault(
            (_identity(q), q.answer if q.needs_answer else str(_unnumbered(as_json(q.row)))), q
        )
    if len(first) < len(questions):
        logger.warning(
            "%d rows to evaluate hold only %d different questions, so repeats are merged.",
            *(len(questions), len(first)),
        )
    return list(first.values())


def _unnumbered(value: Any) -> Any:
    """Without what only numbers a row, such as verl's extra_info.index."""
    if not isinstance(value, dict):
        return value
    return {k: _unnumbered(x) for k, x in value.items() if k not in ("index", "idx", "uid")}


def sample_of(questions: list[Question], size: int) -> list[Question]:
    """The same ones whatever the seed, with every prompt once before any comes twice."""
    counts, ranked = collections.Counter[bytes](), []
    for question in questions:
        counts[identity := _identity(question)] += 1
        ranked.append(((counts[identity], identity), question))
    return [question for _, question in sorted(ranked, key=lambda pair: pair[0])[:size]]


def _identity(question: Question) -> bytes:
    """Of the whole prompt, and of the row too where an environment makes its episodes from it."""
    earlier = [text for turn in question.earlier_turns for text in turn]
    parts = [*earlier, question.text, *(text for _, text in question.fields)]
    prompt = _digest("\0".join([*parts, question.started_reply]).removesuffix("\0"))
    if not question.is_episode:
        return prompt
    row = as_json(question.row)
    # Objects cannot be compared, so a row that holds one is taken to be unlike any other.
    is_opaque = ascii(row) != ascii(as_json(question.row, other=lambda _: None))
    return hashlib.sha256(prompt + ascii([row, is_opaque and question.origin]).encode()).digest()


def _last_turn(question: Question) -> bytes:
    return _digest(question.text)


def _digest(text: str) -> bytes:
    """Equal for texts that differ only in spacing or case, and in no meaningful order."""
    return hashlib.sha256("".join(text.casefold().split()).encode()).digest()
