"""A chat's messages, from the layouts of OpenAI, ShareGPT and transformers to one form."""

import contextlib
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.cells import as_structure, as_text, is_empty, is_list
from adaroll_jax.data.files.rows import column_name, is_blank
from adaroll_jax.data.layouts import ABOUT_THE_ROW, MARK_NAMES
from adaroll_jax.model.chat import REASONING, Turn

_CALL = "call"  # ShareGPT's message whose content is a call, which is the assistant's
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], _CALL),
}
_CONTENT_NAMES = ("content", "value")
_CALL_NAMES = ("tool_calls", "function_call")
_REASONING_NAMES = (REASONING, "reasoning", "thinking")
_FOR_THE_TEMPLATE = ("name", "tool_call_id")
_READ = {"role", "from", *_CONTENT_NAMES, *_CALL_NAMES, *_REASONING_NAMES, *_FOR_THE_TEMPLATE}
_MARKS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Message(NamedTuple):
    """A turn, and whether its row lets it be learnt."""

    turn: Turn
    is_wanted: bool = True


def read_messages(value: Any, name: str, origin: str, ignored: Container[str]) -> list[Message]:
    """Plain text is one turn of the user's. A field that is not read must be `ignored`."""
    if not is_list(value):
        return [Message(Turn("user", as_text(value, name, origin)))]
    if any(_is_padded(message) for message in value):
        value = without_nulls(list(value))
    messages: list[Message] = []
    for given in value:
        role = _role(given, name, origin)
        fields = {key: x for key, x in given.items() if column_name(str(key)) not in ignored}
        _check_all_are_read(fields, origin)
        message = Message(_turn(role, fields, origin), is_wanted(fields, origin))
        if role == _CALL and messages and messages[-1].turn.role == "assistant":
            message = _joined(messages.pop(), message)
        messages.append(message)
    return messages or [Message(Turn("user", ""))]


def is_wanted(fields: Mapping[str, Any], origin: str) -> bool:
    """Whether no field of a row or a message marks it as not to be learnt."""
    wanted = True
    for key, value in fields.items():
        if column_name(str(key)) in MARK_NAMES and not is_blank(value):
            if (mark := _MARKS.get(str(value).strip().lower())) is None:
                raise InputError(
                    f"{origin}: {key!r} says whether to learn from it, so it must be true, false, "
                    f"1 or 0, and not {value!r:.40}. If it means something else, add it to "
                    "Data.ignore_columns."
                )
            wanted &= mark
    return wanted


def read_tools(value: Any, name: str, origin: str) -> list[dict[str, Any]]:
    """The tools' schemas, each wrapped as transformers and OpenAI's chat API wrap it."""
    schemas: list[Any] = [None]
    with contextlib.suppress(InputError):
        tools = as_structure(value, name, origin)
        schemas = [as_structure(x, name, origin) for x in (tools if is_list(tools) else [tools])]
    if not all(isinstance(x, Mapping) and "name" in _function_of(x) for x in schemas):
        raise InputError(
            f"{origin}: {name!r} must be a list of JSON schemas, each with a name. If it means "
            "something else, add it to Data.ignore_columns."
        )
    bare = ({key: x for key, x in schema.items() if key != "type"} for schema in schemas)
    return [
        dict(schema) if "function" in schema else {"type": "function", "function": function}
        for schema, function in zip(schemas, bare, strict=True)
    ]


def without_nulls(value: Any, keep: str | None = None) -> Any:
    """Whatever is under the key `keep` stays as it is."""
    if isinstance(value, Mapping):
        kept = ((key, x) for key, x in value.items() if x is not None or key == keep)
        return {key: x if key == keep else without_nulls(x, keep) for key, x in kept}
    return [without_nulls(item, keep) for item in value] if is_list(value) else value


def _is_padded(message: Any) -> bool:
    """Rows that went through Arrow give each object every key that any of them has, as null.

    Only the assistant calls tools, so that shows in a null for the calls of anyone else.
    """
    if not isinstance(message, Mapping) or message.get("tool_calls", ()) is not None:
        return False
    return message.get("role") != "assistant"


def _role(fields: Any, name: str, origin: str) -> str:
    if isinstance(fields, Mapping):
        written = str(fields.get("role") or fields.get("from"))
        if role := _ROLES.get(written.lower()):
            return role
    raise InputError(
        f"{origin}: {name!r} must be text, or messages that each have a 'content' and the "
        f"'role' system, user, assistant or tool, but holds {str(fields)[:60]}"
    )


def _check_all_are_read(fields: Mapping[str, Any], origin: str) -> None:
    for key in (key for key in fields if key not in _READ):
        name = column_name(str(key))
        if not (name in MARK_NAMES or ABOUT_THE_ROW.fullmatch(name) or is_empty(fields[key])):
            raise InputError(
                f"{origin} has a message with the field {key!r}, which is not understood. If it "
                "changes nothing that is asked or learnt, add it to Data.ignore_columns."
            )


def _turn(role: str, fields: Mapping[str, Any], origin: str) -> Turn:
    content, calls = _one_of(fields, _CONTENT_NAMES, origin), _one_of(fields, _CALL_NAMES, origin)
    if role == _CALL:
        role, content, calls = "assistant", "", content or calls
    more = {key: fields[key] for key in _FOR_THE_TEMPLATE if fields.get(key)}
    if not is_empty(calls) and (calls := as_structure(calls, "tool_calls", origin)) is not None:
        more["tool_calls"] = [_call(x, origin) for x in (calls if is_list(calls) else [calls])]
    more[REASONING] = as_text(_one_of(fields, _REASONING_NAMES, origin), "reasoning", origin)
    more = {key: x for key, x in more.items() if not is_empty(x)}

    parts = content if is_list(content) else [content]
    text = "".join(as_text(_text_of_part(x, origin), "content", origin) for x in parts)
    if role != "assistant" and more.keys() & {"tool_calls", REASONING}:
        raise InputError(f"{origin} has calls or reasoning in a message that is the {role}'s")
    if REASONING in more and "</think>" in text:
        raise InputError(f"{origin} has a reply with reasoning both in its text and beside it")
    return Turn(role, text, more or None)


def _one_of(fields: Mapping[str, Any], names: tuple[str, ...], origin: str) -> Any:
    """The value of whichever of these synonyms has one. Spaces count as a value."""
    values = [fields.get(name) for name in names]
    given = [x for x in values if (x != "" if isinstance(x, str) else not is_empty(x))]
    if any(str(other) != str(given[0]) for other in given[1:]):
        listed = " and ".join(repr(name) for name in names if name in fields)
        raise InputError(f"{origin} has a message whose {listed} differ: keep only one")
    return given[0] if given else None


def _text_of_part(part: Any, origin: str) -> Any:
    if not isinstance(part, Mapping):
        return part
    if part.get("type") not in ("text", "input_text", "output_text"):
        raise InputError(f"{origin} holds content that is not text: {str(part)[:60]}")
    if marks := [key for key in MARK_NAMES if not is_blank(part.get(key))]:
        raise InputError(
            f"{origin} has {marks[0]!r} on a part, but only a whole message may have it"
        )
    return _one_of(part, ("text", *_CONTENT_NAMES), origin)


def _call(call: Any, origin: str) -> dict[str, Any]:
    """As transformers takes it. OpenAI's API writes the arguments as JSON text instead."""
    function = _function_of(call) if isinstance(call, Mapping) else {}
    if not isinstance(function.get("name"), str):
        raise InputError(f"{origin}: a tool call must be an object with a name, not {call!r:.60}")
    known = {"name", "arguments", "parsed_arguments", "parameters", "args", "type", "id", "index"}
    if unknown := [key for key, x in function.items() if key not in known and x is not None]:
        raise InputError(f"{origin}: a tool call has {unknown[0]!r}, and takes only 'arguments'")
    given = _one_of(function, ("arguments", "parameters", "args"), origin)
    arguments = {} if is_empty(given) else as_structure(given, "arguments", origin)
    if not isinstance(arguments, Mapping):
        raise InputError(f"{origin}: a call's 'arguments' must be an object, not {given!r:.60}")
    made = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return made | ({"id": call["id"]} if call.get("id") else {})


def _function_of(wrapped: Mapping[str, Any]) -> Mapping[str, Any]:
    return inner if isinstance(inner := wrapped.get("function"), Mapping) else wrapped


def _joined(first: Message, second: Message) -> Message:
    """ShareGPT writes a reply's text and each of its calls as messages of their own."""
    more = dict(first.turn.more or {})
    more["tool_calls"] = [*first.turn.calls, *second.turn.calls]
    return Message(first.turn._replace(more=more), first.is_wanted and second.is_wanted)
