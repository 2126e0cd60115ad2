"""LaTeX's \\boxed{}, in which solutions give their final answer."""

import re
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped one is only a symbol
_BARE = re.compile(r"[^$\s]++(?=\$)")  # $\boxed 2$


class Box(NamedTuple):
    """What a box or a pair of tags holds, and where it starts and ends in its text."""

    contents: str
    start: int
    end: int


def last_boxed(text: str) -> str | None:
    """The last box's contents: empty if it is never closed, and None if there is no box."""
    found = boxes(text)
    return found[-1].contents if found else None


def boxes(text: str) -> list[Box]:
    """In order. A box that is not closed before the next one opens is empty."""
    openings = list(_BOX.finditer(text))
    limits = [opening.start() for opening in openings[1:]] + [len(text)]
    return [_read(text, opening, limit) for opening, limit in zip(openings, limits, strict=False)]


def _read(text: str, opening: re.Match[str], limit: int) -> Box:
    start, inside = opening.span()
    if text.startswith("{", inside):
        depth = 0
        for brace in _BRACE.finditer(text, inside, limit):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if depth == 0:
                return Box(text[inside + 1 : brace.start()].strip(), start, brace.end())
    elif bare := _BARE.match(text, inside, limit):
        return Box(bare[0], start, bare.end())
    return Box("", start, limit)
