"""Reads inequalities and set-builder notation as the sets of real numbers that they describe."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy

_CONDITION = re.compile(r"[<>]|\\(?:le|ge|ne|in|mid)(?![a-z])")
_BUILDER = re.compile(
    r"\\\{ ?(\\?[a-zA-Z]+) ?(?:\\in ?(?:\\mathbb\{R\}|R) ?)?(?:\\mid|\||:|such that)(.*)\\\}"
)
_MEMBER = re.compile(r"([a-z]) ?\\in(?![a-z])(.*)")
_COMMA_BETWEEN_CONDITIONS = re.compile(r"[,;](?![^()\[\]]*[)\]])")


class RealSet(NamedTuple):
    """A set, and the variables of the inequalities that describe it."""

    members: sympy.Set
    variables: frozenset[str]


def has_condition(text: str) -> bool:
    return bool(_CONDITION.search(text))


def real_set(text: str, parse: Callable[[str], Any]) -> RealSet | None:
    """None unless the text is a set, or conditions on a single variable."""
    variables: set[str] = set()

    def read(part: str) -> sympy.Set:
        part = part.strip(" ,")
        if len(pieces := re.split(r"(?<=\\\}) ?\\cup(?= ?\\\{)", part)) > 1:
            return sympy.Union(*map(read, pieces))
        if builder := _BUILDER.fullmatch(part):
            inner = real_set(builder[2], parse)
            if inner is None or inner.variables != {builder[1].lstrip("\\")}:
                raise ValueError("the condition is not on the set's own variable")
            return inner.members
        for word, combine in (("or", sympy.Union), ("and", sympy.Intersection)):
            if len(pieces := re.split(rf"\b{word}\b", part)) > 1:
                return combine(*map(read, pieces))
        pieces = _COMMA_BETWEEN_CONDITIONS.split(part)
        if len(pieces) > 1 and all(map(has_condition, pieces)):
            sets = list(map(read, pieces))  # a comma means "and", unless nothing then fits
            return (
                both
                if (both := sympy.Intersection(*sets)) != sympy.EmptySet
                else sympy.Union(*sets)
            )
        if member := _MEMBER.fullmatch(part):
            variables.add(member[1])
            return read(member[2])
        value = parse(part.replace(r"\mathbb{R}", r"(-\infty,\infty)"))
        if isinstance(value, sympy.Set):
            return value.doit()
        if not isinstance(value, sympy.And | sympy.core.relational.Relational):
            raise ValueError("it is neither a set nor a condition")
        (variable,) = value.free_symbols
        variables.add(variable.name)
        relations = value.args if isinstance(value, sympy.And) else [value]
        return sympy.Intersection(*(relation.doit().as_set() for relation in relations))

    try:
        members = read(text)
    except (ValueError, AttributeError, NotImplementedError, TypeError):
        return None
    return RealSet(members, frozenset(variables)) if len(variables) < 2 else None
