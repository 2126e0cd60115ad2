"""How a conversation is written for one model, with one set of tools."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from adaroll_jax.model.call_format import (
    PROBE_SCHEMA,
    CallFormat,
    with_calls_as_text,
    writes_calls,
)
from adaroll_jax.model.chat import ChatTemplate, Turn
from adaroll_jax.model.tokenizer import Tokenizer


class Dialogue:
    """Without a chat template, each turn is a paragraph. `schemas` are the tools'."""

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate | None, schemas: Sequence[dict[str, Any]]
    ) -> None:
        self.tokenizer, self._template, self._without_tools = tokenizer, template, template
        self.call_format = self._format_for(schemas)
        self.offer = self.call_format.offer(schemas)
        if self._template and self.call_format.in_template:
            self._template = self._template.with_tools(schemas)

    def prompt(self, turns: Sequence[Turn], started: str = "") -> str:
        """Up to where the assistant's reply begins, or goes on from what it has `started`."""
        if self._template:
            return self._template.prompt(turns, started)
        return "\n\n".join([turn.content for turn in turns] + [started] * bool(started))

    def whole(self, turns: Sequence[Turn]) -> str:
        return self._template.whole(turns) if self._template else self.prompt(turns)

    def introduced(self, turns: Sequence[Turn], system_prompt: str | None) -> list[Turn]:
        """With the run's system prompt, unless they have their own, and with any offer of tools."""
        turns = list(turns)
        if system_prompt and turns[0].role != "system":
            turns.insert(0, Turn("system", system_prompt))
        if self.offer:
            own = [turns.pop(0).content] if turns[0].role == "system" else []
            turns.insert(0, Turn("system", "\n\n".join([*own, self.offer])))
        return turns

    def as_shown(self, turns: Sequence[Turn]) -> list[Turn]:
        """A row's turns. Calls and results that the template would drop go into their text."""
        if self._template is None:
            turns = list(map(_with_reasoning_as_text, turns))
        if not any(turn.calls or turn.role == "tool" for turn in turns) or self._shows_calls:
            return list(turns)
        form = CallFormat() if self.offer else self._format_for([PROBE_SCHEMA])
        shown = []
        for are_results, group in itertools.groupby(turns, lambda turn: turn.role == "tool"):
            if not are_results:
                shown += [with_calls_as_text(turn, form.margin) for turn in group]
            elif self.tokenizer.has_earlier_tools:
                shown += [CallFormat().results([turn.content])[0] for turn in group]
            else:
                shown += form.results([turn.content for turn in group])
        return shown

    def between(self, last_token: int, turns: Sequence[Turn], system: str) -> list[int]:
        """What follows a reply that ended with `last_token`. The turns' content stays text.

        Only the new turns are rendered, so the tokens that were sampled are never encoded again.
        """
        escaped = [Turn(x.role, self.tokenizer.as_foreign_text(x.content)) for x in turns]
        return self.encode_after(last_token, self.after_a_reply(escaped, system))

    def after_a_reply(self, turns: Sequence[Turn], system: str) -> str:
        """The text from a reply's last word to the next reply, for turns that have been marked."""
        shown = []
        for are_results, group in itertools.groupby(turns, lambda turn: turn.role == "tool"):
            if are_results:
                shown += self.call_format.results([turn.content for turn in group])
            else:
                shown += self.as_shown(list(group))
        if self._template is None:
            return "".join(f"\n\n{x.content}" for x in shown)
        return self._template.after_a_reply(shown, system)

    def encode_after(self, last_token: int, text: str) -> list[int]:
        ids, stops = self.tokenizer.encode_piece(text), self.tokenizer.stop_ids
        is_closed_twice = ids and last_token in stops and ids[0] in stops
        return ids[1:] if is_closed_twice else ids

    @cached_property
    def closing(self) -> str:
        """What the template writes after a chat's last reply."""
        return self._template.after_a_reply() if self._template else ""

    @cached_property
    def end_of_reply(self) -> int:
        """The stop token that the template writes. A tokenizer's own may end a document instead."""
        ids, stops = self.tokenizer.encode_piece(self.closing.lstrip()), self.tokenizer.stop_ids
        return ids[0] if ids and ids[0] in stops else stops[0]

    @cached_property
    def _shows_calls(self) -> bool:
        return bool(self._without_tools and not self.offer and writes_calls(self._without_tools))

    def _format_for(self, schemas: Sequence[dict[str, Any]]) -> CallFormat:
        found = CallFormat.of(self._without_tools, schemas)
        return CallFormat() if found.margin and self.tokenizer.has_earlier_tools else found


def _with_reasoning_as_text(turn: Turn) -> Turn:
    thinking = f"<think>\n{turn.reasoning}\n</think>\n\n" * bool(turn.reasoning)
    return turn._replace(content=thinking + turn.content)
