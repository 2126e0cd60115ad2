"""What a run records of a user's objects: enough to notice that one has changed, and no code."""

import functools
import hashlib
import inspect
import linecache
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any, NotRequired, TypedDict


class Described(TypedDict):
    """One object's entry in run.json."""

    name: str
    passed: bool  # to `train`; otherwise a setting names it
    fingerprint: str  # "METHOD:HASH". Those of different methods cannot be compared.
    arguments: NotRequired[str]  # a hash of those that a partial or an instance was made with


def describe(thing: Any, *, passed: bool) -> Described:
    named = getattr(thing, "func", thing)
    named = named if hasattr(named, "__qualname__") else type(named)
    name = f"{getattr(named, '__module__', '')}:{named.__qualname__}"
    described = Described(name=name, passed=passed, fingerprint=f"source:{_digest(thing)}")
    if arguments := _arguments(thing):
        described["arguments"] = _digest(arguments)
    return described


def has_changed(before: Described, now: Described) -> bool:
    (method, old), (this_method, new) = (x["fingerprint"].split(":") for x in (before, now))
    return method == this_method and old != new


def _digest(thing: Any) -> str:
    return hashlib.sha256(ascii(list(_plain_values(thing, {}))).encode()).hexdigest()[:16]


def _arguments(thing: Any) -> tuple[Any, ...]:
    """An instance's are the attributes that its constructor names. The others may count calls."""
    if isinstance(thing, functools.partial):
        return (*thing.args, *sorted(thing.keywords.items()))
    instance = getattr(thing, "__self__", thing)
    if not isinstance(make := type(instance).__init__, types.FunctionType):
        return ()
    _, *names = inspect.signature(make).parameters
    return tuple(getattr(instance, name, None) for name in names)


def _plain_values(thing: Any, seen: dict[int, Any]) -> Iterator[object]:
    """The source and the constants that `thing` reaches. An upgrade of AdaRoll is no edit."""
    package = str(getattr(thing, "__module__", "")).partition(".")[0]
    if isinstance(thing, str | bytes | int | float | None):
        yield thing
    elif id(thing) not in seen and package not in ("adaroll_jax", "adaroll_solver"):
        seen[id(thing)] = thing  # kept, so that nothing else gets its id
        for part in _parts(thing):
            yield from _plain_values(part, seen)


def _parts(thing: Any) -> Sequence[Any]:
    """What can be mutated counts only by its class."""
    match thing:
        case tuple():
            return thing
        case re.Pattern():
            return [thing.pattern, thing.flags]
        case functools.partial():
            return [thing.func, *thing.args, *sorted(thing.keywords.items())]
        case types.MethodType():
            return [thing.__func__]
        case types.FunctionType(__code__=code):
            linecache.checkcache(code.co_filename)
            source = "".join(linecache.getlines(code.co_filename))  # its module's, or its cell's
            defaults = [thing.__defaults__, *(thing.__kwdefaults__ or {}).items()]
            cells = [x.cell_contents for x in thing.__closure__ or () if x != types.CellType()]
            named = map(thing.__globals__.get, _names(code))  # in a notebook, of other cells too
            own = [
                x for x in named if getattr(x, "__module__", None) in (None, "re", thing.__module__)
            ]
            return [thing.__qualname__, source, *defaults, *cells, *own]
    kind = thing if isinstance(thing, type) else type(thing)
    return [kind.__name__, *(x for x in vars(kind).values() if type(x) is types.FunctionType)]


def _names(code: types.CodeType) -> list[str]:
    """In order, with those of its lambdas and comprehensions."""
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return sorted(set(code.co_names).union(*map(_names, inner)))
