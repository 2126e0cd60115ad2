"""From a request's messages to the model's tokens, and from its reply's text to a message."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from adaroll_jax.agents.api import Message, Request
from adaroll_jax.data.messages import read_messages, read_tools
from adaroll_jax.data.settings import RowSettings
from adaroll_jax.model.chat import Turn, check_variables, system_message
from adaroll_jax.model.dialogue import Dialogue
from adaroll_jax.model.tokenizer import Tokenizer

DIALOGUES_KEPT = 64  # each is for one set of tools
WIDE_TOKEN = 16  # characters; far above any usual text's mean
_ORIGIN = "The request"
# What a client may send back of a reply, or add for another provider, and no model reads.
_ASIDES = ("refusal", "annotations", "cache_control", "parsed", "provider_specific_fields")
_THINKING = re.compile(r"\s*<think>(?:(.*)</think>(.*)|(.*))", re.DOTALL)


class Chat(NamedTuple):
    """What a request asks of the model."""

    turns: list[Turn]  # as the client sent them
    setup: str  # its tools and its template's variables, as JSON
    dialogue: Dialogue
    text: str  # the prompt
    system: str  # as the prompt has it


class Prompter:
    """Nothing that a client sends can become a control token."""

    def __init__(self, tokenizer: Tokenizer, data: RowSettings) -> None:
        self.tokenizer, self._data = tokenizer, data
        self._has_template = data.chat and tokenizer.chat_template is not None
        self._dialogue = functools.lru_cache(DIALOGUES_KEPT)(self._new_dialogue)

    def chat(self, request: Request, own_stops: tuple[str, ...] = ()) -> Chat:
        """`own_stops` are the run's stop strings."""
        turns = [x.turn for x in read_messages(request.messages, "messages", _ORIGIN, _ASIDES)]
        tools = read_tools(request.tools, "tools", _ORIGIN) if request.tools else []
        variables = dict(request.chat_template_kwargs)
        check_variables(variables, _ORIGIN)
        if request.reasoning_effort:
            variables["reasoning_effort"] = request.reasoning_effort
        dialogue = self._dialogue(setup := json.dumps([tools, variables]))
        shown = dialogue.as_shown(self._escaped(turns))
        shown = dialogue.introduced(shown, self._data.system_prompt)
        text = dialogue.prompt(shown) if self._has_template else self._as_sampled(shown, own_stops)
        return Chat(turns, setup, dialogue, text, system_message(shown))

    def encode(self, chat: Chat, context: int) -> list[int]:
        """Of a text that is far too long for the `context`, only a start that is too long."""
        for text in dict.fromkeys([chat.text[: WIDE_TOKEN * context], chat.text]):
            (tokens,) = self.tokenizer.encode([text], add_special_tokens=not self._has_template)
            if len(tokens) > context:
                break
        return tokens

    def following(self, chat: Chat, last_token: int, turns: Sequence[Turn]) -> list[int] | None:
        """The tokens between a reply and the next, if these turns come between them.

        None if the template writes them otherwise in this chat.
        """
        text = chat.dialogue.after_a_reply(self._escaped(turns), chat.system)
        is_alike = chat.text.endswith(text.removeprefix(chat.dialogue.closing))
        return chat.dialogue.encode_after(last_token, text) if is_alike else None

    def message(self, request: Request, chat: Chat, text: str, opened: bool) -> Message:
        """`opened` says that the prompt began the thinking. A malformed call stays text."""
        reasoning, form = None, chat.dialogue.call_format
        if found := _THINKING.match("<think>" * opened + text):
            thought, said, unfinished = found.groups("")
            reasoning, text = (thought + unfinished).strip("\n"), said.lstrip("\n")
        written = form.calls(text) if request.tools and request.tool_choice == "auto" else []
        if not (calls := [call for call in written if not call.fault]):
            return Message(text, reasoning)
        calls = calls if request.parallel_tool_calls else calls[:1]
        content = form.turn(text, calls).as_message()["content"]
        # The API has no place for text between the calls, or after them.
        later = text[len(content) :].split("</tool_call>")[1:]
        only_calls = all(not x.strip() or x.lstrip().startswith(form.opening) for x in later)
        only_calls &= text.rstrip().endswith(("}", "</tool_call>", "</function>"))
        return Message(content, reasoning, calls, is_whole=only_calls and calls == written)

    def _as_sampled(self, turns: Sequence[Turn], own_stops: tuple[str, ...]) -> str:
        """With no template, a reply comes straight after its prompt, and keeps its stop token."""
        stop = self.tokenizer.backend.id_to_token(self.tokenizer.stop_ids[0]) or ""
        return turns[0].content + "".join(
            text + stop * (not text.endswith(own_stops)) if role == "assistant" else f"\n\n{text}"
            for role, text, _ in turns[1:]
        )

    def _escaped(self, turns: Sequence[Turn]) -> list[Turn]:
        """The model's own turns may hold the tags that it writes, such as <think>."""
        own, foreign = self.tokenizer.as_plain_text, self.tokenizer.as_foreign_text
        return [
            Turn(role, (own if role == "assistant" else foreign)(text), _each_text(foreign, more))
            for role, text, more in turns
        ]

    def _new_dialogue(self, setup: str) -> Dialogue:
        tools, variables = _each_text(self.tokenizer.as_foreign_text, json.loads(setup))
        variables = self._data.chat_template_kwargs | variables
        template = self.tokenizer.template(variables) if self._data.chat else None
        return Dialogue(self.tokenizer, template, tools)


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {change(key): _each_text(change, x) for key, x in value.items()}
    if isinstance(value, list):
        return [_each_text(change, x) for x in value]
    return change(value) if isinstance(value, str) else value
