"""How tools are offered to a model, how it writes a call, and how results go back to it."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.thinking import spoken
from adaroll_jax.model.chat import HELLO, ChatTemplate, Turn

logger = logging.getLogger(__name__)

PLAIN_OPENING = "<tool_call>"
_PLAIN_OFFER = """You can call these tools:
{}
To call one, reply with <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>. \
Its result comes back between <tool_response> and </tool_response>."""
# Llama's call has an optional mark. Without arguments, an object is an answer.
_BARE_CALL = re.compile(
    r'\s*(?:<\|python_tag\|>\s*)?(?=\{)(?=.*"name")(?=.*"(?:parameters|arguments)")', re.DOTALL
)
_ANOTHER_CALL = re.compile(r"\s*[;,]?\s*(?=\{)")
# Qwen3.5 writes a call in tags, and each value on lines of its own.
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_FUNCTION_END = re.compile(r"\s*</function>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as its template writes them
_RESULT_TAG = re.compile("<(?=/?tool_response>)")
PROBE_SCHEMA = {"type": "function", "function": {"name": "probe_name", "parameters": {}}}


class Call(NamedTuple):
    """A call that the model wrote, or else what is wrong with it."""

    name: str
    arguments: dict[str, Any]
    fault: str = ""


_PROBE = Call("probe_name", {"probe_key": "probe_value"})


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object after `opening`. If that is empty, the object is the whole reply."""

    opening: str = PLAIN_OPENING
    in_template: bool = False  # otherwise tools are offered and answered in plain text
    tagged: dict[str, Any] | None = None  # if calls are in tags, the tools' parameters by name
    margin: str = ""  # inside the tags, where the template offers tools but writes no call

    @classmethod
    def of(cls, template: ChatTemplate | None, schemas: Sequence[dict[str, Any]]) -> Self:
        """Learnt from the way in which the template itself writes a call."""
        if template is None or not schemas:
            return cls()
        offering = template.with_tools(schemas)
        if offering.prompt([HELLO]) == template.prompt([HELLO]):
            return cls()
        written = _probe_reply(offering)
        if found := re.search(r'(<[^<>]*>|\[\w+\])?\s*\{\s*"name":\s*"probe_name"', written):
            learnt = cls((found[1] or "").removeprefix("</think>"), in_template=True)
            if learnt.calls(written) == [_PROBE]:
                return learnt
        if re.search(r"<tool_call>\s*<function=probe_name>\s*<parameter=probe_key>", written):
            tools = (schema.get("function", schema) for schema in schemas)
            return cls(PLAIN_OPENING, True, {x["name"]: x.get("parameters", {}) for x in tools})
        if "probe_name" not in written and '<tool_call>\n{"name"' in offering.prompt([HELLO]):
            return cls(PLAIN_OPENING, True, margin="\n")  # SmolLM3's calls are in a reply's text
        logger.warning(
            "The chat template's calls are in an unknown form, so tools use the plain format."
        )
        return cls()

    def offer(self, schemas: Sequence[dict[str, Any]]) -> str:
        """What the system message gains. It is empty where the template offers the tools."""
        lines = "\n".join(json.dumps(x.get("function", x), ensure_ascii=False) for x in schemas)
        return _PLAIN_OFFER.format(lines) if schemas and not self.in_template else ""

    def calls(self, reply: str, opened: bool = False) -> list[Call]:
        """Those that the reply makes outside its thinking. They are only ever parsed as data."""
        text, calls = spoken(reply, opened), list[Call]()
        if self.opening:
            found = (opening := re.compile(re.escape(self.opening))).search(text)
        else:
            found = _BARE_CALL.match(text)
        while found:
            if self.tagged is None:
                call, end = _read_call(text, found.end())
            else:
                call, end = _read_tags(text, found.end(), self.tagged)
            calls.append(call)
            found = _ANOTHER_CALL.match(text, end) if end > found.end() else None
            if self.opening and not found:
                found = opening.search(text, end)
        return calls

    def turn(self, reply: str, calls: Sequence[Call]) -> Turn:
        """The reply, and the form in which TRL gives it to a reward."""
        if not calls:
            return Turn("assistant", reply)
        made = [{"name": x.name, "arguments": x.arguments} for x in calls if not x.fault]
        more: dict[str, Any] = {"tool_calls": [{"type": "function", "function": x} for x in made]}
        more["content"] = reply.partition(self.opening or "{")[0].rstrip() if made else reply
        return Turn("assistant", reply, more)

    def results(self, texts: Sequence[str]) -> list[Turn]:
        texts = [_RESULT_TAG.sub("&lt;", text) for text in texts]  # or it could forge another
        if self.in_template:
            return [Turn("tool", text) for text in texts]
        return [Turn("user", "\n".join(f"<tool_response>{x}</tool_response>" for x in texts))]


def writes_calls(template: ChatTemplate) -> bool:
    """Many a template leaves a message's tool calls out."""
    return "probe_name" in _probe_reply(template)


def _probe_reply(template: ChatTemplate) -> str:
    """How the template writes a reply that only calls a tool."""
    try:
        whole = template.whole([HELLO, CallFormat().turn("", [_PROBE])])
        return whole.removeprefix(template.prompt([HELLO]))
    except InputError:
        return ""


def with_calls_as_text(turn: Turn, margin: str = "") -> Turn:
    """For a template that does not write calls."""
    calls = (json.dumps(x.get("function", x), ensure_ascii=False) for x in turn.calls)
    written = (f"<tool_call>{margin}{call}{margin}</tool_call>" for call in calls)
    others = {key: x for key, x in (turn.more or {}).items() if key != "tool_calls"}
    return Turn(turn.role, margin.join(filter(None, [turn.content, *written])), others or None)


def _read_call(text: str, start: int) -> tuple[Call, int]:
    """Also gives where its JSON ends, or `start` if there is none."""
    try:
        call, end = json.JSONDecoder().raw_decode(text, len(text) - len(text[start:].lstrip()))
    except (ValueError, RecursionError):
        return Call("", {}, fault="it is not valid JSON"), start
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return Call("", {}, fault='it must be an object with a "name"'), end
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, dict):
        return Call("", {}, fault="its arguments must be an object"), end
    return Call(call["name"], arguments), end


def _read_tags(text: str, start: int, tools: dict[str, Any]) -> tuple[Call, int]:
    if function := _FUNCTION.match(text, start):
        arguments, end = {}, function.end()
        while found := _PARAMETER.match(text, end):
            arguments[found[1]] = _tagged_value(found[1], found[2], tools.get(function[1], {}))
            end = found.end()
        if closing := _FUNCTION_END.match(text, end):
            return Call(function[1], arguments), closing.end()
    form = "<function=NAME><parameter=KEY>VALUE</parameter></function>"
    return Call("", {}, fault=f"it must have the form {form}"), start


def _tagged_value(name: str, text: str, parameters: dict[str, Any]) -> Any:
    """Nothing is quoted, so only the parameter's type tells 7 from "7"."""
    schema, defined = parameters.get("properties", {}).get(name, {}), parameters.get("$defs", {})
    options = schema.get("anyOf", [schema])
    types = [defined.get(x.get("$ref", "").split("/")[-1], x).get("type") for x in options]
    try:
        value = json.loads(_PYTHON_WORDS.get(text, text))
    except (ValueError, RecursionError):
        return text
    return text if "string" in types and not (value is None and "null" in types) else value
