"""`Data.prompt`: text in which {question} and columns' names stand for a row's own."""

import re
from collections.abc import Mapping

QUESTION = "{question}"
# Braces straight after a LaTeX command, as in \boxed{answer}, are the command's own.
_PLACEHOLDER = re.compile(r"\\[a-zA-Z]+(?:\{(?!question\})[^{}]*\})+|\{([^\W\d][\w .-]*)\}")


def placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(template))))


def filled(template: str, texts: Mapping[str, str]) -> str:
    """In one pass, so that braces in a row stay text. Names that `texts` lacks stay as they are."""
    return _PLACEHOLDER.sub(lambda found: texts.get(found[1], found[0]), template)
