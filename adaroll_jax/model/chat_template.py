"""Rendering a model's chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.model.chat import Turn

_END_OF_CONTENT = "\ufdd1"  # Unicode keeps this for a program's own use
_HELLO = Turn("user", "Hello")


class ChatTemplate:
    """A template with its variables. Any failure of it is an `InputError`."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self._source = source
        self._compiled: jinja2.Template | None = None
        self._variables = {"add_generation_prompt": True, "tools": None, **variables}

    def prompt(self, turns: Sequence[Turn], started: str = "") -> str:
        """Up to where the assistant's reply begins, or goes on from what it has `started`."""
        return self._around(turns, started)[0] if started else self._render(turns)

    def with_tools(self, schemas: Sequence[dict[str, Any]]) -> "ChatTemplate":
        return ChatTemplate(self._source, self._variables | {"tools": list(schemas)})

    def after_a_reply(self, turns: Sequence[Turn] = ()) -> str:
        """What follows the assistant's last word: its turn's end, or all up to its next reply."""
        if not turns:
            return self._around([_HELLO], "Hello")[1]
        text = self._render([_HELLO, Turn("assistant", "Hello" + _END_OF_CONTENT), *turns])
        _, found, after = text.partition(_END_OF_CONTENT)
        if not found:
            raise InputError("the model's chat template drops earlier replies")
        return after

    def reply_that_calls(self, function: dict[str, Any]) -> str:
        """A reply that only calls the tool `function`, which has a "name" and "arguments"."""
        calls = [{"type": "function", "function": function}]
        messages = [_HELLO._asdict(), {"role": "assistant", "content": "", "tool_calls": calls}]
        whole = self._render([], messages=messages, add_generation_prompt=False)
        return whole.removeprefix(self.prompt([_HELLO]))

    def _around(self, turns: Sequence[Turn], reply: str) -> tuple[str, str]:
        chat = [*turns, Turn("assistant", reply + _END_OF_CONTENT)]
        text = self._render(chat, add_generation_prompt=False)
        before, found, after = text.rpartition(_END_OF_CONTENT)
        if not found:
            raise InputError("the model's chat template drops a reply, so none can be continued")
        return before, after

    def _render(self, turns: Sequence[Turn], **variables: Any) -> str:
        try:
            template = self._compiled = self._compiled or _compile(self._source)
            messages = {"messages": [turn._asdict() for turn in turns]}
            return template.render(self._variables | messages | variables)
        except Exception as error:  # a template can raise whatever its expressions can
            raise InputError(
                f"the model's chat template failed: {first_line(error)}. "
                "Data.chat = False does without it."
            ) from None


def _compile(source: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    # A template comes with a download, so it runs in a sandbox. It is given no clock: Llama 3's
    # then writes a fixed date, and a run repeats on another day.
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.filters["tojson"] = lambda x, **options: json.dumps(x, ensure_ascii=False, **options)
    # transformers' {% generation %} only marks the assistant's text, and renders it as it is.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    return sandbox.from_string(re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source))
