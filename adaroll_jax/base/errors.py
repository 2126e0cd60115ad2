"""How bad input is refused."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the remedy."""


def check_name(what: str, name: object, known: Iterable[str]) -> None:
    """Refuses a name that is not known, suggesting the nearest one."""
    names = list(known)
    if name not in names:
        nearest = difflib.get_close_matches(str(name), names, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise InputError(f"{what} must be one of {', '.join(names)}, not {name!r}.{hint}")


@contextlib.contextmanager
def as_input_error(prefix: str = "") -> Iterator[None]:
    """Around calls to the solver, whose every ValueError names a bad argument."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{prefix}{error}") from None


def some_of(origins: list[str]) -> str:
    """The first few, for a warning."""
    return ", ".join(origins[:5]) + (", …" if len(origins) > 5 else "")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
