"""Whether two normalised answers are equal, by math-verify. It can hang, so a worker runs it.

Left to itself, math-verify takes a part of what it cannot parse whole, rounds decimals to six
places, finds all tiny values equal, and lets any equation stand for its right side. Each would
reward a wrong answer, so each is closed here.
"""

import json
import logging
import math
import re
import resource
import signal
import sys
from typing import Any, NamedTuple

import latex2sympy2_extended as latex
import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig

MOST_MEMORY = 4 * 2**30  # bytes
DIGITS = 60

_TIDY = latex.NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none"
)
_ORDERED = (sympy.Interval, sympy.Tuple)
_KEEP_CASE = ConversionConfig(lowercase_symbols=False)
# The parser takes a whole number before a bracket for a mixed number: 2(3) would be 5.
_BEFORE_A_BRACKET = re.compile(r"((?<![\w^])\d+|\)) *(?=\()")
_DECIMAL = re.compile(r"(?<![\d.])(\d*)\.(\d+)(?![\d.])")
# The parser drops or misreads these: a base, a time, an ellipsis, and two numbers side by side.
_UNREAD = re.compile(r"(?<=\d)\}?_\{?(\d+)|(\d:\d\d|[ap]\.m\.|\.\.\.|(?<![\w^])(?<!frac )\d+ +\d)")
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


def equal(given: str, answer: str) -> bool:
    try:
        if _UNREAD.findall(given) != _UNREAD.findall(answer):
            return False
        is_real = not math_verify.grader.should_treat_as_complex(f"{given} {answer}")
        ours, theirs = _as_sets(given, answer) or (_parse(given, is_real), _parse(answer, is_real))
        if _has_equation(ours) != _has_equation(theirs):
            return False
        is_set = _has_condition(given + " " + answer) or r"\{" in given + answer
        pairs = ((ours, theirs), (theirs, ours))
        if is_set and any(isinstance(a, sympy.FiniteSet) and type(b) in _ORDERED for a, b in pairs):
            return False  # {4, 9} is neither the interval nor the point (4, 9)
        if any(map(_differ_in_value, _in_order(ours), _in_order(theirs))):
            return False
        return math_verify.verify(theirs, ours, numeric_precision=DIGITS, timeout_seconds=None)
    except Exception:  # whatever text makes the parser or SymPy raise is no answer
        return False


def _parse(text: str, is_real: bool) -> Any:
    text = re.sub("[¤%°]", "", text).strip()  # as between plain numbers
    text = re.sub(r"(?<=\{)\d{1,3}(?:,\d{3})+(?=\})", lambda x: x[0].replace(",", ""), text)
    text = _DECIMAL.sub(lambda x: rf"(\frac{{{int(x[1] + x[2])}}}{{{10 ** len(x[2])}}})", text)
    text = _BEFORE_A_BRACKET.sub(r"\1 \\cdot ", latex.normalize_latex(text, _TIDY))
    return latex.latex2sympy(
        text, is_real=is_real, normalization_config=None, conversion_config=_KEEP_CASE
    )


def _as_sets(given: str, answer: str) -> tuple[Any, Any] | None:
    """Where one is a condition, and both describe sets of the same variable."""
    if not _has_condition(given + " " + answer):
        return None
    ours, theirs = _real_set(given), _real_set(answer)
    if ours and theirs and len(ours.variables | theirs.variables) < 2:
        return ours.members, theirs.members
    return None


def _has_condition(text: str) -> bool:
    return bool(_CONDITION.search(text))


def _real_set(text: str) -> RealSet | None:
    """What a set, set-builder notation or inequalities in one variable describe, or else None."""
    variables: set[str] = set()

    def read(part: str) -> sympy.Set:
        part = part.strip(" ,")
        if len(pieces := re.split(r"(?<=\\\}) ?\\cup(?= ?\\\{)", part)) > 1:
            return sympy.Union(*map(read, pieces))
        if builder := _BUILDER.fullmatch(part):
            inner = _real_set(builder[2])
            if inner is None or inner.variables != {builder[1].lstrip("\\")}:
                raise ValueError("the condition is not on the set's own variable")
            return inner.members
        for word, combine in (("or", sympy.Union), ("and", sympy.Intersection)):
            if len(pieces := re.split(rf"\b{word}\b", part)) > 1:
                return combine(*map(read, pieces))
        pieces = _COMMA_BETWEEN_CONDITIONS.split(part)
        if len(pieces) > 1 and all(map(_has_condition, pieces)):
            sets = list(map(read, pieces))  # a comma means "and", unless nothing then fits
            both = sympy.Intersection(*sets)
            return both if both != sympy.EmptySet else sympy.Union(*sets)
        if member := _MEMBER.fullmatch(part):
            variables.add(member[1])
            return read(member[2])
        value = _parse(part.replace(r"\mathbb{R}", r"(-\infty,\infty)"), is_real=True)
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


def _has_equation(value: Any) -> bool:
    return isinstance(value, sympy.Basic) and value.has(sympy.Eq)


def _in_order(value: Any) -> list[Any]:
    if isinstance(value, sympy.Interval):
        return [value.start, value.end]
    return list(value) if isinstance(value, sympy.Tuple | sympy.MatrixBase) else [value]


def _differ_in_value(*pair: Any) -> bool:
    """By their ratio, so however small they are."""
    if not all(isinstance(x, sympy.Expr) and x.is_number for x in pair):
        return False
    a, b = (x.evalf(DIGITS) for x in pair)
    return bool(
        a.is_finite and b.is_finite and a != 0 != b and abs(a / b - 1) > 10 ** (10 - DIGITS)
    )


def serve(deadline: float) -> None:
    """A line of JSON [given, answer] in, and a line with 0 or 1 out. It starts with "ready"."""
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    replies, sys.stdout = sys.stdout, sys.stderr
    # The parser builds its tables on first use, which must not count against a deadline.
    if not equal(r"(\frac{x^2-1}{x-1}, \sqrt{8})", r"(x+1, 2\sqrt{2})"):
        raise SystemExit("math-verify does not recognise two equal answers")
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.alarm(math.ceil(deadline) + 5)  # ends a hung worker whose parent has died
        print(int(equal(*json.loads(line))), file=replies, flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
