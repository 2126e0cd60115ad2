"""Reads rows from JSON Lines or a JSON array, keeping each value as it was written.

`datasets` infers a type for each column, which rewrites answers (27.0, 2020-01-01), and cannot
name the line of a broken row.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adaroll_jax.checks import InputError
from adaroll_jax.tasks.text import read_text


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("a key occurs twice")
    return row


_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_unique_keys
)


def json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row, after where it stands. Numbers come as their text, and NaN as None."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        for number, row in enumerate(_decode(text, path, first_line=1), start=1):
            yield f"{path.name} row {number}", row
        return
    # Not splitlines(), which also breaks at separators that JSON strings may hold.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield f"{path.name} line {number}", _decode(line, path, first_line=number)


def _decode(text: str, path: Path, first_line: int) -> Any:
    try:
        return _DECODER.decode(text.lstrip("\ufeff"))  # joined files have a mark in mid-file
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{path} line {line} is not valid JSON ({getattr(error, 'msg', error)}). "
            "The file must hold one object a line, or one array of objects."
        ) from None
