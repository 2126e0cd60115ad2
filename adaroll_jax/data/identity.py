"""When two rows are the same question, so that none is both trained on and held out."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from adaroll_jax.data.files.rows import column_name
from adaroll_jax.data.question import Question
from adaroll_jax.data.task import as_json
from adaroll_jax.model.chat import Turn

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
    return _with(_prompt(question), others) if others else _prompt(question)


def row_key(question: Question) -> str:
    """By which a later run knows it, whatever that run's system prompt."""
    turns = tuple(turn for turn in question.earlier_turns if turn.role != "system")
    return as_given(replace(question, earlier_turns=turns)).hex()[:16]


def whole_row(question: Question) -> bytes:
    """That of text version 2, to which a row that holds an object is unlike any other."""
    if not question.is_episode:
        return _prompt(question)
    row = as_json(question.row)
    is_opaque = ascii(row) != ascii(as_json(question.row, other=lambda _: None))
    return _with(_prompt(question), [row, is_opaque and question.origin])


def last_turn(question: Question) -> bytes:
    """That of text version 1."""
    return _digest(question.text)


def _prompt(question: Question) -> bytes:
    earlier = [text for turn in question.earlier_turns for text in turn[:2]]
    parts = [*earlier, question.text, *(text for _, text in question.fields)]
    return _digest("\0".join([*parts, question.started_reply]).removesuffix("\0"))


def _with(prompt: bytes, others: list[Any]) -> bytes:
    return hashlib.sha256(prompt + ascii(others).encode()).digest()


def _contents(thing: Any) -> str:
    """What an object shows of itself, without its address, which differs between processes."""
    is_shown = type(thing).__repr__ is not object.__repr__
    shown = repr(thing if is_shown else (type(thing), getattr(thing, "__dict__", None)))
    return re.sub(" at 0x[0-9a-f]+", "", shown)


def _digest(text: str) -> bytes:
    """Equal for texts that differ only in spacing or case, and in no meaningful order."""
    return hashlib.sha256("".join(text.casefold().split()).encode()).digest()
