"""Reads rows from JSON Lines or a JSON array, keeping each value as it was written.

`datasets` infers a type for each column, which rewrites answers (27.0, 2020-01-01), and cannot
name the line of a broken row.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

from adaroll_jax.base.errors import InputError, some_of

DEEPEST = 50  # levels of brackets in a row


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("a key occurs twice")
    return row


class _Digits(str):
    """A number, as it was written."""


_DECODER = json.JSONDecoder(
    parse_int=_Digits,
    parse_float=_Digits,
    parse_constant=lambda _: None,
    object_pairs_hook=_unique_keys,
)


def json_rows(
    text: str, path: Path, has_columns: Callable[[Iterable[str]], bool]
) -> Iterator[tuple[str, Any]]:
    """Each row, after where it stands. Numbers come as their text, and NaN as None."""
    # Not splitlines(), which also breaks at separators that JSON strings may hold.
    lines = [(number, x) for number, x in enumerate(text.split("\n"), start=1) if x.strip()]
    start, first = lines[0] if lines else (1, "")
    try:
        whole = _decode(text.strip(), path, first_line=start)
    except InputError:
        if first.lstrip().startswith("[") or first.rstrip().endswith(("{", "[", ",")):
            raise  # it is one value over many lines
        yield from ((f"{path.name} line {n}", _decode(x, path, first_line=n)) for n, x in lines)
        return
    if (rows := _rows_within(whole, path, has_columns)) is None:
        yield f"{path.name} line {start}", whole
    else:
        yield from ((f"{path.name} row {number}", x) for number, x in enumerate(rows, start=1))


def _rows_within(
    whole: Any, path: Path, has_columns: Callable[[Iterable[str]], bool]
) -> list[Any] | None:
    """Those of an array, or of an object such as {"data": [...]} that is not itself a row."""
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else None
    lists = [k for k, x in whole.items() if isinstance(x, list) and x and isinstance(x[0], dict)]
    names = [name for name in lists if has_columns(whole[name][0])]
    if not names or has_columns(whole):
        return None
    if len(names) > 1:
        raise InputError(f"{path} holds several lists of rows ({some_of(names)}): keep one a file")
    return whole[names[0]]


def with_numbers(value: Any) -> Any:
    """A row as `json.loads` would give it."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    if not isinstance(value, _Digits):
        return value
    try:
        return json.loads(value)
    except ValueError:  # Python limits the digits of an int that it reads from text
        return int(Decimal(value))


def json_text(value: Any) -> str:
    """One line that gives a row back, with its numbers as they were written."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{json_text(k)}: {json_text(x)}' for k, x in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(json_text, value))}]"
    if isinstance(value, Real) and not isinstance(value, bool):
        return str(value) if math.isfinite(value) else "null"
    return value if isinstance(value, _Digits) else json.dumps(value, default=str)


def _decode(text: str, path: Path, first_line: int) -> Any:
    too_deep = f"{path} line {first_line} starts a value that is nested more than {DEEPEST} deep"
    try:
        value = _DECODER.decode(text.lstrip("\ufeff"))  # joined files have a mark in mid-file
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        remedy = "The file must hold one object a line, or one array of objects."
        if "escape" in str(cause):
            remedy = "A single backslash, as in LaTeX, must be doubled."
        raise InputError(f"{path} line {line} is not valid JSON ({cause}). {remedy}") from None
    if text.count("[") + text.count("{") > DEEPEST and _is_deeper_than(DEEPEST, value):
        raise InputError(too_deep)
    return value


def _is_deeper_than(levels: int, value: Any) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper_than(levels - 1, item) for item in items)
