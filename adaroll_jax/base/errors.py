"""How bad input is refused. The error itself is the solver's, which also installs alone."""

import contextlib
import logging
from collections.abc import Iterator

from adaroll_solver.errors import InputError as InputError
from adaroll_solver.errors import check_name as check_name
from adaroll_solver.errors import printable as printable


class ToolError(Exception):
    """What a tool raises to tell the model why a call failed. Other errors' text is kept back."""


@contextlib.contextmanager
def as_input_error(prefix: str = "") -> Iterator[None]:
    """Around a call whose every ValueError names a bad argument."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{prefix}{error}") from None


def some_of(origins: list[str]) -> str:
    """The first few, for a warning."""
    return printable(", ".join(origins[:5])) + (", …" if len(origins) > 5 else "")


def warn_of(origins: list[str], message: str) -> None:
    """Warns if there are any. `message` has a %d for their number, and the first few follow it."""
    if origins:
        logging.getLogger(__name__).warning(f"{message}: %s", len(origins), some_of(origins))


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return printable((str(error).strip() or type(error).__name__).splitlines()[0])
