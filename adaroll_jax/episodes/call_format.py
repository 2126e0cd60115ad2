"""How tools are offered to a model, how it writes a call, and how results go back to it."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from adaroll_jax.base.errors import InputError
from adaroll_jax.model.chat import ChatTemplate, Turn

logger = logging.getLogger(__name__)

PLAIN_OPENING = "<tool_call>"
_PLAIN_OFFER = """You can call these tools:
{}
To call one, reply with <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>. \
Its result comes back between <tool_response> and </tool_response>."""
_PROBE = {"name": "probe_name", "arguments": {"probe_key": "probe_value"}}


class Call(NamedTuple):
    """A call that the model wrote, or else what is wrong with it."""

    name: str
    arguments: dict[str, Any]
    fault: str = ""


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object after `opening`. If that is empty, the object is the whole reply."""

    opening: str = PLAIN_OPENING
    in_template: bool = False  # otherwise tools are offered and answered in plain text

    @classmethod
    def of(cls, template: ChatTemplate | None, schemas: Sequence[dict[str, Any]]) -> Self:
        """Learnt from the way in which the template itself writes a call."""
        hello = [Turn("user", "Hello")]
        if template is None or not schemas:
            return cls()
        offering = template.with_tools(schemas)
        if offering.prompt(hello) == template.prompt(hello):
            return cls()
        try:
            written = offering.reply_that_calls(_PROBE)
        except InputError:
            written = ""
        if found := re.search(r'(<[^<>]*>|\[\w+\])?\s*\{\s*"name":\s*"probe_name"', written):
            learnt = cls((found[1] or "").removeprefix("</think>"), in_template=True)
            if learnt.calls(written) == [Call("probe_name", {"probe_key": "probe_value"})]:
                return learnt
        logger.warning("The chat template's calls are not JSON, so tools use the plain format.")
        return cls()

    def offer(self, schemas: Sequence[dict[str, Any]]) -> str:
        """What the system message gains. It is empty where the template offers the tools."""
        lines = "\n".join(json.dumps(x["function"], ensure_ascii=False) for x in schemas)
        return _PLAIN_OFFER.format(lines) if schemas and not self.in_template else ""

    def calls(self, reply: str) -> list[Call]:
        """Those that the reply makes after any thinking. They are only ever parsed as JSON."""
        reply = reply.rpartition("</think>")[2].partition("<think>")[0]  # which may be cut off
        if self.opening:
            return [_read_call(text) for text in reply.split(self.opening)[1:]]
        reply = reply.strip().removeprefix("<|python_tag|>")  # Llama's optional mark
        return [_read_call(reply)] if re.match(r'\s*\{.*"name"', reply, re.DOTALL) else []

    def results(self, texts: Sequence[str]) -> list[Turn]:
        if self.in_template:
            return [Turn("tool", text) for text in texts]
        return [Turn("user", "\n".join(f"<tool_response>{x}</tool_response>" for x in texts))]


def _read_call(text: str) -> Call:
    try:
        call, _ = json.JSONDecoder().raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return Call("", {}, fault="it is not valid JSON")
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return Call("", {}, fault='it must be an object with a "name"')
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, dict):
        return Call("", {}, fault="its arguments must be an object")
    return Call(call["name"], arguments)
