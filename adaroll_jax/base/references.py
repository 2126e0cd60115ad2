"""How a config names a user's object: "module:name"."""

import importlib.util
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from adaroll_jax.base.errors import InputError, check_name, first_line
from adaroll_jax.base.migrations import current_name


def is_reference(name: str) -> bool:
    return name.count(":") == 1 and all(name.split(":"))


def import_named(what: str, name: str) -> Any:
    """The object at "module:attribute"."""
    module, _, attribute = current_name(name).partition(":")
    try:
        if module not in sys.modules and not importlib.util.find_spec(module.partition(".")[0]):
            sys.path.append("")  # the working folder
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:  # importing runs the user's code
        raise InputError(f"{what} {name!r} cannot be imported: {first_line(error)}") from error


def check_reference(what: str, name: object, known: Iterable[str]) -> None:
    """Refuses what is neither a known name nor "module:name". Imports nothing."""
    if not isinstance(name, str) or ":" not in name:
        check_name(what, name, known)
    elif not is_reference(name):
        raise InputError(f"{what} must be a built-in name or 'module:name', not {name!r}")


def find_named(what: str, name: str, known: Mapping[str, Any]) -> Any:
    check_reference(what, name, known)
    return known[name] if name in known else import_named(what, name)
