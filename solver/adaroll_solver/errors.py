"""How bad input is refused. The trainer's commands import this, so it must stay quick to import."""

import difflib
import re
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


def printable(text: str) -> str:
    """With control characters spelled out, so that a user's text cannot command a terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def check_name(what: str, name: object, known: Iterable[str]) -> None:
    """Refuses a name that is not known, suggesting the nearest one."""
    names = list(known)
    if not isinstance(name, str) or name not in names:
        nearest = difflib.get_close_matches(str(name), names, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise InputError(f"{what} must be one of {', '.join(names)}, not {name!r}.{hint}")
