"""Finding a column in a row, and reading its value as text or as JSON."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.files.json_rows import with_numbers
from adaroll_jax.data.files.rows import column_name, is_blank

_STRUCTURED_NAMES = {"messages", "conversations", "reward_model"}
_WRITTEN_OUT = re.compile(r"""\s*+(?P<list>\[?)\s*+\{\s*+(['"])(?P<key>\w+)\2\s*:""")


def present(row: Mapping[str, Any], groups: Sequence[Sequence[str]]) -> list[str]:
    """The row's columns from the first group of names that has any."""
    keys = _keys_by_name(tuple(row))
    for group in groups:
        if found := [key for name in group for key in keys.get(name, ())]:
            return found
    return []


@functools.lru_cache(maxsize=256)
def _keys_by_name(keys: tuple[Any, ...]) -> dict[str, list[str]]:
    by_name: dict[str, list[str]] = {}
    for key in keys:
        if isinstance(key, str):
            by_name.setdefault(column_name(key), []).append(key)
    return by_name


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
            columns = row if isinstance(row, Mapping) else {}
            has = ", ".join(str(key) for key in columns if key in keys or not keys) or "none"
            remedy = f"Name the right one in Data.{what}_column, or with --{what}-column."
            raise InputError(
                f"{origin} must have one {named or what!r} field; it has {has[:200]}. "
                + ("Data.prompt names it." if what == "prompt" else remedy)
            )
        row = row[keys[0]]
    return keys[0], row


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def is_empty(value: Any) -> bool:
    return len(value) == 0 if is_list(value) or isinstance(value, Mapping) else is_blank(value)


def leaves(value: Any) -> Iterator[Any]:
    """Each text, number or other plain value that a cell holds, at any depth."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def as_text(value: Any, name: str, origin: str) -> str:
    if not isinstance(value, str) and is_blank(value):
        return ""
    if not isinstance(value, str | Number) or _may_be_rounded(value):
        raise InputError(
            f"{origin}: {name!r} must be text or an exact number, but was read as the "
            f"{type(value).__name__} {str(value)[:40]}. Store it as text in a .jsonl file, and "
            "give that file as the source."
        )
    text, column = str(value), column_name(name)
    if column in _STRUCTURED_NAMES or (column in ("prompt", "completion") and is_a_chat(text)):
        check_is_not_written_out(text, name, origin)
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{origin}: {name!r} holds half of a Unicode surrogate pair")
    return text


def is_a_chat(text: str) -> bool:
    """Whether it starts as a list of messages does, in JSON or in Python."""
    found = _WRITTEN_OUT.match(text)
    return bool(found and found["list"] and found["key"] in ("role", "content"))


def check_is_not_written_out(text: str, name: str, origin: str) -> None:
    if _WRITTEN_OUT.match(text):
        raise InputError(
            f"{origin}: {name!r} is an object written out as text, as saving to CSV leaves it. "
            "Use the JSON Lines or Parquet file."
        )


def as_listed_text(value: Any, name: str, origin: str) -> str:
    """For a prompt: numbers in a list share a line, and any other entry has one of its own."""
    if isinstance(value, Mapping):
        return "\n".join(f"{k}: {as_listed_text(x, name, origin)}" for k, x in value.items())
    if not is_list(value):
        return as_text(value, name, origin)
    entries = [as_listed_text(entry, name, origin) for entry in value]
    return (", " if all(re.fullmatch(r"-?[\d.]+", x) for x in entries) else "\n").join(entries)


def as_structure(value: Any, name: str, origin: str) -> Any:
    """A list or an object, which may be stored as JSON text."""
    if not isinstance(value := with_numbers(value), str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InputError(f"{origin}: {name!r} must be valid JSON, not {value!r:.60}") from None


def _may_be_rounded(value: Any) -> bool:
    if isinstance(value, np.float32):
        return bool(abs(value) >= 2**24)
    return isinstance(value, float) and abs(value) >= 2**53
