"""When two rows are the same question, so that none is both trained on and held out."""

import collections
import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np

from adaroll_jax.data.files.rows import column_name
from adaroll_jax.data.question import Question
from adaroll_jax.model.chat import Turn

logger = logging.getLogger(__name__)

Identity = Callable[[Question], bytes]
_IDENTIFIER = re.compile(
    r"(?:(?:row|sample|example|question|problem|unique)?_)?(?:u?u?id|idx|index)"
)


def as_given(question: Question, system_prompt: str | None = None) -> bytes:
    """By what the model is given, and what an environment is, apart from a row's identifiers."""
    if question.earlier_turns[:1] == (Turn("system", system_prompt or ""),):
        question = replace(question, earlier_turns=question.earlier_turns[1:])
    others = [as_json(x) for x in (*question.earlier_turns, *question.later_turns) if x.more]
    others += [turn.content for turn in question.later_turns]
    if question.is_episode:
        row = (question.row or {}).items()
        given = {k: x for k, x in row if not _IDENTIFIER.fullmatch(column_name(str(k)))}
        others.append(as_json(given or dict(row), _contents))  # an id alone is what it is given
    return digest_with(of_prompt(question), others) if others else of_prompt(question)


def row_key(question: Question) -> str:
    """By which a later run knows it, whatever that run's system prompt."""
    turns = tuple(turn for turn in question.earlier_turns if turn.role != "system")
    return as_given(replace(question, earlier_turns=turns)).hex()[:16]


def part_of(sizes: Mapping[Any, int], allowed: Iterable[Any], share: float, most: int) -> list[Any]:
    """The first `allowed` questions, up to `share` of all and of their `sizes` in rows."""
    questions, rows = min(most, int(share * len(sizes))), int(share * sum(sizes.values()))
    part: list[Any] = []
    for key in allowed:
        if len(part) < questions and sizes[key] <= rows:
            part.append(key)
            rows -= sizes[key]
    return part


def without_repeats(questions: list[Question], identity: Identity = as_given) -> list[Question]:
    """Some evaluation files hold each question many times, in place of a number of samples."""
    first: dict[tuple[bytes, str, str], Question] = {}
    for q in questions:
        graded_by = q.answer if q.needs_answer else str(_unnumbered(as_json(q.row)))
        first.setdefault((identity(q), str(q.template_kwargs), graded_by), q)
    if len(first) < len(questions):
        logger.warning(
            "%d rows to evaluate hold only %d different questions, so repeats are merged.",
            *(len(questions), len(first)),
        )
    return list(first.values())


def sample_of(
    questions: list[Question], size: int, identity: Identity = as_given
) -> list[Question]:
    """The same ones whatever the seed, with every prompt once before any comes twice."""
    counts, ranked = collections.Counter[bytes](), []
    for question in questions:
        counts[key := identity(question)] += 1
        ranked.append(((counts[key], key), question))
    return [question for _, question in sorted(ranked, key=lambda pair: pair[0])[:size]]


def as_json(value: Any, other: Callable[[Any], Any] = lambda x: type(x).__name__) -> Any:
    """The same in every process. An object of another kind counts only by its type."""
    if isinstance(value, Mapping):
        return {str(key): as_json(value[key], other) for key in sorted(value, key=str)}
    if isinstance(value, set | frozenset):
        return sorted((as_json(x, other) for x in value), key=str)
    if isinstance(value, list | tuple):
        return [as_json(x, other) for x in value]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUO":
        return as_json(value.tolist(), other)
    if isinstance(value, str | int | float | None):
        return value
    return str(value) if isinstance(value, Number | bytes) else other(value)


def of_prompt(question: Question) -> bytes:
    earlier = [text for turn in question.earlier_turns for text in (turn.role, turn.content)]
    parts = [*earlier, question.text, *(text for _, text in question.fields)]
    return of_text("\0".join([*parts, question.started_reply]).removesuffix("\0"))


def of_text(text: str) -> bytes:
    """Equal for texts that differ only in spacing or case, and in no meaningful order."""
    return hashlib.sha256("".join(text.casefold().split()).encode()).digest()


def digest_with(digest: bytes, others: list[Any]) -> bytes:
    return hashlib.sha256(digest + ascii(others).encode()).digest()


def _unnumbered(value: Any) -> Any:
    """Without what only numbers a row, such as verl's extra_info.index."""
    if not isinstance(value, dict):
        return value
    return {k: _unnumbered(x) for k, x in value.items() if k not in ("index", "idx", "uid")}


def _contents(thing: Any) -> str:
    """What an object shows of itself, without its address, which differs between processes."""
    is_shown = type(thing).__repr__ is not object.__repr__
    shown = repr(thing if is_shown else (type(thing), getattr(thing, "__dict__", None)))
    return re.sub(" at 0x[0-9a-f]+", "", shown)
