"""A conversation's turns, and the model's template that makes text of them."""

import copy
import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from adaroll_jax.base.errors import InputError, first_line

REASONING = "reasoning_content"


class Turn(NamedTuple):
    """One message of a conversation: who speaks, and what they say."""

    role: str  # "system", "user", "assistant" or "tool"
    content: str
    # The message's other entries, such as "tool_calls". A "content" here is the text around those.
    more: Mapping[str, Any] | None = None

    @property
    def calls(self) -> Sequence[Mapping[str, Any]]:
        return (self.more or {}).get("tool_calls", ())

    @property
    def reasoning(self) -> str:
        return (self.more or {}).get(REASONING, "")

    def as_text(self) -> dict[str, str]:
        return {"role": self.role, "content": self.content}

    def as_message(self) -> dict[str, Any]:
        """As transformers and TRL hold it."""
        return {**self.as_text(), **(self.more or {})}


def system_message(turns: Sequence[Turn]) -> str:
    return turns[0].content if turns[0].role == "system" else ""


_END_OF_CONTENT = "\ufdd1"  # Unicode keeps this for a program's own use
_CLOCK = re.compile(r"""strftime_now(?:\((['"])(.*?)\1\))?""")
_DATE = datetime.datetime(2025, 7, 1)
HELLO = Turn("user", "Hello")
_NO_VARIABLES = {"chat_template", "messages", "add_generation_prompt", "continue_final_message"}


class ChatTemplate:
    """A template with its variables, in transformers' sandbox. Any failure is an `InputError`."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        from transformers import PreTrainedTokenizerBase

        # So that a run repeats on another day. Llama 3's asks for a clock first, and has a date of
        # its own. SmolLM3's just reads it.
        timeless = _CLOCK.sub(lambda x: repr(_DATE.strftime(x[2])) if x[1] else "no_clock", source)
        self._renderer = PreTrainedTokenizerBase(chat_template=timeless)
        self._variables = {"add_generation_prompt": True, **variables}

    def prompt(self, turns: Sequence[Turn], started: str = "") -> str:
        """Up to where the assistant's reply begins, or goes on from what it has `started`."""
        return self._around(turns, started)[0] if started else self._render(turns)

    def whole(self, turns: Sequence[Turn]) -> str:
        return self._render(turns, add_generation_prompt=False)

    def with_tools(self, schemas: Sequence[dict[str, Any]]) -> "ChatTemplate":
        offering = copy.copy(self)
        offering._variables = self._variables | {"tools": list(schemas)}
        return offering

    def after_a_reply(self, turns: Sequence[Turn] = (), system: str = "") -> str:
        """What follows the assistant's last word: its turn's end, or all up to its next reply.

        The chat's `system` message can change that, as SmolLM3's /no_think does.
        """
        opening = [Turn("system", system.replace(_END_OF_CONTENT, ""))] if system else []
        return self._around([*opening, HELLO], "Hello", turns)[1]

    def _around(
        self, earlier: Sequence[Turn], reply: str, later: Sequence[Turn] = ()
    ) -> tuple[str, str]:
        """The text up to the end of `reply`, and the text after it."""
        chat = [*earlier, Turn("assistant", reply + _END_OF_CONTENT), *later]
        text = self._render(chat) if later else self._render(chat, add_generation_prompt=False)
        # The other turns come from rows and tools, and may hold the mark themselves.
        before, found, after = (text.partition if later else text.rpartition)(_END_OF_CONTENT)
        if not found:
            raise InputError("the model's chat template drops a reply, so none can be continued")
        return before, after

    def _render(self, turns: Sequence[Turn], **variables: Any) -> str:
        messages = [turn.as_message() for turn in turns]
        try:
            options = self._variables | variables
            return self._renderer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template can raise whatever its expressions can
            raise InputError(f"the model's chat template failed: {first_line(error)}") from None


def check_variables(variables: Mapping[str, Any], origin: str) -> None:
    """A row may set a template's variables, but neither replace it nor steer its renderer."""
    if names := sorted(_NO_VARIABLES.intersection(variables)):
        raise InputError(f"{origin}: 'chat_template_kwargs' cannot set {names[0]!r}")
