"""LaTeX's \\boxed{}, in which solutions give their final answer."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped one is only a symbol


def last_boxed(text: str) -> str | None:
    """The last box's contents: empty if it is never closed, and None if there is no box."""
    *before, inside = _BOX.split(text)
    if not before:
        return None
    if not inside.startswith("{"):  # $\boxed 2$
        bare = re.match(r"([^$\s]+)\$", inside)
        return bare[1] if bare else ""
    depth = 0
    for brace in _BRACE.finditer(inside):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return inside[1 : brace.start()].strip()
    return ""
