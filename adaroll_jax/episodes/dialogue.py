"""The tokens that carry a conversation from the end of one reply to the start of the next."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from adaroll_jax.data.settings import Data
from adaroll_jax.episodes.call_format import CallFormat, writes_calls
from adaroll_jax.model.chat import Turn
from adaroll_jax.model.tokenizer import Tokenizer


class Dialogue:
    """Only the new turns are rendered, so the tokens that were sampled are never encoded again."""

    def __init__(self, tokenizer: Tokenizer, data: Data, schemas: Sequence[dict[str, Any]]) -> None:
        self.tokenizer = tokenizer
        self._template = tokenizer.template(data.chat_template_kwargs) if data.chat else None
        self._without_tools = self._template
        self.call_format = CallFormat.of(self._template, schemas)
        self.offer = self.call_format.offer(schemas)
        self.template_kwargs = dict(data.chat_template_kwargs)
        if self._template and self.call_format.in_template:
            self._template = self._template.with_tools(schemas)
            self.template_kwargs["tools"] = list(schemas)

    @cached_property
    def shows_calls(self) -> bool:
        """Whether the template is left to write a prompt's own calls and results."""
        return bool(self._without_tools and not self.offer and writes_calls(self._without_tools))

    def between(self, last_token: int, turns: Sequence[Turn]) -> list[int]:
        """What follows a reply that ended with `last_token`. The turns' content stays text."""
        turns = [Turn(x.role, self.tokenizer.as_foreign_text(x.content)) for x in turns]
        if turns[0].role == "tool":
            turns = self.call_format.results([turn.content for turn in turns])
        if self._template is None:
            return self.tokenizer.encode_piece("".join(f"\n\n{x.content}" for x in turns))
        ids = self.tokenizer.encode_piece(self._template.after_a_reply(turns))
        stops = self.tokenizer.stop_ids
        return ids[1:] if last_token in stops and ids[0] in stops else ids  # closed only once
