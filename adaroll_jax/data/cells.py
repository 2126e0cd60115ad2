"""Finding a column in a row, and reading its value as text or as a chat."""

import re
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.files.json_rows import with_numbers
from adaroll_jax.data.files.rows import column_name, is_blank
from adaroll_jax.model.chat import Turn

_STRUCTURED_NAMES = {"prompt", "messages", "conversations", "reward_model", "ground_truth"}
_WRITTEN_OUT = re.compile(r"""\s*+(?P<list>\[?)\s*+\{\s*+(['"])(?P<key>\w+)\2\s*:""")
_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
}
_OF_TOOLS = ("tool_calls", "tool_call_id", "name")


def check_is_row(row: Any, origin: str) -> None:
    if not isinstance(row, Mapping):
        raise InputError(
            f"{origin} must be an object with named columns, such as 'question' and 'answer', "
            f"not {row!r:.60}"
        )


def present(row: Mapping[str, Any], groups: Sequence[Sequence[str]]) -> list[str]:
    """The row's columns from the first group of names that has any."""
    names = {key: column_name(key) for key in row if isinstance(key, str)}
    found = ([key for key, name in names.items() if name in group] for group in groups)
    return next(filter(None, found), [])


def find(
    row: Any, named: str | None, usual: Sequence[Sequence[str]], origin: str, what: str
) -> tuple[str, Any]:
    """A column's name and value. In `named`, a dot goes into an object."""
    if named is None:
        path = [usual]
    else:
        whole = [[column_name(named)]]
        path = [whole] if present(row, whole) else [[[column_name(x)]] for x in named.split(".")]
    for groups in path:
        keys = present(row, groups) if isinstance(row, Mapping) else []
        if len(keys) != 1:
            has = ", ".join(map(str, keys or row)) if isinstance(row, Mapping) and row else "none"
            remedy = f"Name the right one in Data.{what}_column, or with --{what}-column."
            raise InputError(
                f"{origin} must have one {named or what!r} field; it has {has[:200]}. "
                + ("Data.prompt names it." if what == "prompt" else remedy)
            )
        row = row[keys[0]]
    return keys[0], row


def as_text(value: Any, name: str, origin: str, *, may_be_a_chat: bool = False) -> str:
    if not isinstance(value, str) and is_blank(value):
        return ""
    if not isinstance(value, str | Number) or _may_be_rounded(value):
        raise InputError(
            f"{origin}: {name!r} must be text or an exact number, but was read as the "
            f"{type(value).__name__} {str(value)[:40]}. Store it as text in a .jsonl file, and "
            "give that file as the source."
        )
    found = _WRITTEN_OUT.match(text := str(value))
    is_a_chat = may_be_a_chat and found and found["list"] and found["key"] in ("role", "content")
    if is_a_chat or (found and column_name(name) in _STRUCTURED_NAMES):
        raise InputError(
            f"{origin}: {name!r} is an object written out as text, as saving to CSV leaves it. "
            "Use the JSON Lines or Parquet file."
        )
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{origin}: {name!r} holds half of a Unicode surrogate pair")
    return text


def as_listed_text(value: Any, name: str, origin: str) -> str:
    """For a prompt: numbers in a list share a line, and any other entry has one of its own."""
    if isinstance(value, Mapping):
        return "\n".join(f"{k}: {as_listed_text(x, name, origin)}" for k, x in value.items())
    if not isinstance(value, list | tuple | np.ndarray):
        return as_text(value, name, origin)
    entries = [as_listed_text(entry, name, origin) for entry in value]
    return (", " if all(re.fullmatch(r"-?[\d.]+", x) for x in entries) else "\n").join(entries)


def chat_of(
    value: Any, name: str, origin: str, *, strip: bool = False
) -> tuple[list[Turn], str | None]:
    """The turns up to the user's or a tool's last, and the reply to that if there is one."""
    turns = turns_of(value, name, origin)
    is_reply = len(turns) > 1 and turns[-1].role == "assistant"
    reply = turns.pop().content if is_reply else None
    if turns[-1].role not in ("user", "tool") or all(turn.role != "user" for turn in turns):
        raise InputError(f"{origin}: {name!r} must end with the user's question, or a reply to it")
    return [x._replace(content=x.content.strip()) if strip else x for x in turns], reply


def _may_be_rounded(value: Any) -> bool:
    if isinstance(value, np.float32):
        return bool(abs(value) >= 2**24)
    return isinstance(value, float) and abs(value) >= 2**53


def turns_of(value: Any, name: str, origin: str) -> list[Turn]:
    """Plain text is one turn of the user's."""
    if not isinstance(value, list | tuple):
        is_a_reply = column_name(name) == "completion"  # which may be any other JSON
        return [Turn("user", as_text(value, name, origin, may_be_a_chat=is_a_reply))]
    turns = []
    for message in value:
        fields = message if isinstance(message, Mapping) else {}
        role = _ROLES.get(str(fields.get("role", fields.get("from"))).lower())
        if role is None or not {"content", "value", "tool_calls"} & fields.keys():
            raise InputError(
                f"{origin}: {name!r} must be text, or messages that each have a 'content' and the "
                f"'role' system, user, assistant or tool, but holds {str(message)[:60]}"
            )
        content = fields.get("content", fields.get("value"))
        parts = content if isinstance(content, list) else [content]
        text = "".join(as_text(_text_of_part(x, name, origin), name, origin) for x in parts)
        more = {key: with_numbers(fields[key]) for key in _OF_TOOLS if fields.get(key)}
        calls = more.get("tool_calls", [])
        if not (isinstance(calls, list) and all(isinstance(call, Mapping) for call in calls)):
            raise InputError(f"{origin}: 'tool_calls' must be a list of objects, not {calls!r:.60}")
        turns.append(Turn(role, text, more if more and (calls or role == "tool") else None))
    return turns or [Turn("user", "")]


def _text_of_part(part: Any, name: str, origin: str) -> Any:
    if isinstance(part, Mapping) and part.get("type") != "text":
        raise InputError(f"{origin}: {name!r} holds a part that is not text: {str(part)[:60]}")
    return part.get("text") if isinstance(part, Mapping) else part
