"""A utility as a config or a command names it: one of the solver's, or "module:name"."""

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.references import check_reference, import_named
from adaroll_solver import Utility
from adaroll_solver.bamdp.utilities import PAPER_NAMES, UTILITIES


def check_utility(what: str, name: str) -> None:
    """Imports nothing."""
    check_reference(what, name, [*UTILITIES, *PAPER_NAMES])


def load_utility(what: str, name: str) -> str | Utility:
    """As `solve_policy` takes it. A plain function of (successes, failures) is summed."""
    check_utility(what, name)
    if ":" not in name:
        return name
    found = import_named(what, name)
    if not isinstance(found, Utility) and not callable(found):
        raise InputError(f"{what} {name!r} must be a Utility or a function, not {found!r}")
    return found if isinstance(found, Utility) else Utility(found)
