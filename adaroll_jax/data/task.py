"""Questions with their tokenised prompts."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, Self

import numpy as np

from adaroll_jax.base.errors import InputError, warn_of
from adaroll_jax.base.thinking import is_thinking
from adaroll_jax.data.question import Question
from adaroll_jax.data.settings import Data, filled
from adaroll_jax.episodes.call_format import in_plain_text
from adaroll_jax.episodes.dialogue import Dialogue
from adaroll_jax.episodes.rules import Rules
from adaroll_jax.model.chat import Turn
from adaroll_jax.model.settings import TEXT_VERSION
from adaroll_jax.model.tokenizer import Tokenizer

_MARK = re.compile(r"\\boxed|<answer>|####")


@dataclass(frozen=True)
class Task:
    """Questions, each with the tokens of its prompt, and what answers the model's replies."""

    questions: list[Question]
    prompts: list[list[int]]  # one for each question
    rules: Rules | None = None  # the tools and the environment

    @classmethod
    def of_all(
        cls, questions: list[Question], tokenizer: Tokenizer, data: Data, rules: Rules | None = None
    ) -> Self:
        """Each question also learns what its prompt asks for, and how that ends."""
        prompts, is_tiny = encode_chats(questions, tokenizer, data, rules), tokenizer.is_of_bytes

        def as_asked(q: Question, ids: list[int]) -> Question:
            systems = [x.content for x in q.earlier_turns if x.role == "system"]
            instructions = [data.prompt, q.text, *(systems or [data.system_prompt or ""])]
            return replace(
                q,
                is_tinys=q.is_tinys and is_tiny,
                asks_for_a_mark=any(map(_MARK.search, instructions)),
                opens_thinking=tokenizer.opens_thinking(ids) or is_thinking(q.started_reply),
            )

        return cls(list(map(as_asked, questions, prompts)), prompts, rules)

    @classmethod
    def encode(
        cls, questions: list[Question], tokenizer: Tokenizer, data: Data, rules: Rules | None = None
    ) -> Self:
        """Leaves out, and names, the questions whose prompt is over the limit."""
        task = cls.of_all(questions, tokenizer, data, rules)
        lengths = list(map(len, task.prompts))
        limit = f"Data.max_prompt_tokens = {data.max_prompt_tokens}"
        if min(lengths, default=0) > data.max_prompt_tokens:
            raise InputError(
                f"every prompt is longer than {limit}: raise it to {max(lengths)} to keep them all"
            )
        too_long = [
            f"{question.origin} ({length} tokens)"
            for question, length in zip(questions, lengths, strict=True)
            if length > data.max_prompt_tokens
        ]
        warn_of(too_long, f"Left out %d questions with prompts over {limit}")
        return task.select(i for i, n in enumerate(lengths) if n <= data.max_prompt_tokens)

    def __len__(self) -> int:
        return len(self.questions)

    def select(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        questions = [self.questions[i] for i in indices]
        return type(self)(questions, [self.prompts[i] for i in indices], self.rules)

    def fingerprint(self, text_version: int = TEXT_VERSION) -> str:
        """Changes if a prompt does, or what its reward is given, or their order."""
        graded_by = [
            q.answer
            if q.row is None or (text_version == 1 and q.needs_answer)
            else [q.answer, as_json(q.row)]
            for q in self.questions
        ]
        return hashlib.sha256(json.dumps([self.prompts, graded_by]).encode()).hexdigest()


def encode_chats(
    questions: list[Question],
    tokenizer: Tokenizer,
    data: Data,
    rules: Rules | None = None,
    *,
    finished: bool = False,
    schemas: Sequence[dict[str, Any]] = (),
) -> list[list[int]]:
    """The settings may hold control tokens. In a row they stay text, unless the settings say so."""
    escaped, dialogue = [], Dialogue(tokenizer, data, schemas or (rules.schemas if rules else []))

    def literal(text: Any, origin: str) -> Any:
        """Also each text inside a tool call."""
        if isinstance(text, Mapping):
            return {literal(key, origin): literal(x, origin) for key, x in text.items()}
        if not isinstance(text, str):
            return [literal(x, origin) for x in text] if isinstance(text, list | tuple) else text
        plain = text if data.control_tokens else tokenizer.as_plain_text(text)
        if plain != text:
            escaped.append(origin)
        return plain

    def as_shown(turns: Iterable[Turn], origin: str) -> list[Turn]:
        plain = [Turn(*literal(turn, origin)) for turn in turns]
        has_calls = any(turn.more or turn.role == "tool" for turn in plain)
        return list(map(in_plain_text, plain)) if has_calls and not dialogue.shows_calls else plain

    texts, earlier = [], []
    for q in questions:
        fields = {name: literal(text, q.origin) for name, text in (*q.fields, ("question", q.text))}
        texts.append(filled(data.prompt, fields))
        turns = as_shown(q.earlier_turns, q.origin)
        if data.system_prompt and not (turns and turns[0].role == "system"):
            turns.insert(0, Turn("system", data.system_prompt))
        if dialogue.offer:
            own = [turns.pop(0).content] if turns and turns[0].role == "system" else []
            turns.insert(0, Turn("system", "\n\n".join([*own, dialogue.offer])))
        earlier.append(turns)
    later = [as_shown(q.later_turns, q.origin) for q in questions]
    started = [literal(q.started_reply, q.origin) for q in questions]
    warn_of(
        list(dict.fromkeys(escaped)),
        "%d rows hold a control token of the model's, which is read as plain text. If they are "
        "meant to, set Data.control_tokens = True",
    )
    return tokenizer.encode_prompts(
        texts,
        chat=data.chat,
        earlier=earlier,
        later=later,
        started=started,
        template_kwargs=dialogue.template_kwargs,
        finished=finished,
    )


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
