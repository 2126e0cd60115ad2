"""The grader's quick part: finds a response's final answer, and settles what needs no algebra."""

import re
from fractions import Fraction
from typing import NamedTuple

from adaroll_jax.tasks.boxes import last_boxed
from adaroll_jax.tasks.numbers import FACTOR, NUMBER, normalise, number_in, value_of

LONGEST_FORMULA = 1000  # characters; a longer one matches only the same text

_MARKER = re.compile(r"####|(?i:\banswer(?: is\b:?| ?:))|(?m:^)A:(?=[^\n]*\s*\Z)")
_SIDE = re.compile(r" *[a-zA-Z]\w* *|[-+*/().,\d ]+")  # of an equation: a name, or arithmetic
_LIST_ITEM = re.compile(r"\d+[.)] +\w")
_UNIT = re.compile(rf"(?<=\d) +(?!{FACTOR}|or\b)[a-zA-Z]{{2}}[a-zA-Z ]*\Z")
_MATHS = re.compile(r"(?<!\\)\$\$?|\\[()\[\]]")  # what opens or closes it


class Formulas(NamedTuple):
    """Two pieces of LaTeX that only algebra can compare."""

    given: str
    answer: str


def quick_verdict(response: str, answer: str) -> int | Formulas:
    """1 if the final answer of `response` is `answer`, 0 if it is not, or what is left to compare.

    The final answer is the last `\\boxed{}`; or else what comes straight after the last "####",
    "Answer:", "the answer is" or a closing line's "A:"; or else the last number or formula.
    """
    answer = last_boxed(answer) or answer
    value, given = value_of(normalise(answer)), last_boxed(response)
    if given is None:
        if value is not None:
            return int(_number_in_prose(normalise(response)) == value)
        given = _formula_in_prose(response, answer)

    if _same_text(given, answer):
        return 1
    stated = value_of(_UNIT.sub("", _after_working(normalise(given).strip())))
    if stated is not None and value is not None:
        return int(stated == value)
    if not given or max(len(given), len(answer)) > LONGEST_FORMULA:
        return 0
    return Formulas(given, answer)


def grade(response: str, answer: str) -> int:
    """`quick_verdict` alone: what it cannot settle is wrong."""
    return int(quick_verdict(response, answer) == 1)


def is_number(answer: str) -> bool:
    """Whether this answer is compared by its exact value."""
    return value_of(normalise(answer)) is not None


def _after_marker(response: str) -> str | None:
    markers = list(_MARKER.finditer(response))
    return response[markers[-1].end() :].strip() if markers else None


def _number_in_prose(response: str) -> Fraction | None:
    rest = _after_marker(response)
    if rest is None:
        return number_in(response, -1)
    line = rest.partition("\n")[0]
    stated = _after_working(line)
    # A marker may only open a heading, a list or more reasoning.
    if re.match(NUMBER, stated) and (line == rest or not _LIST_ITEM.match(stated)):
        return number_in(stated, 0)
    return number_in(rest, -1)


def _formula_in_prose(response: str, answer: str) -> str:
    rest = _after_marker(response)
    text = response if rest is None else rest.lstrip("* \n")
    line = text if rest is None else text.partition("\n")[0]
    pieces = _MATHS.split(line if len(_MATHS.findall(line)) > 1 else text)  # odd ones are maths
    if len(pieces) < 3 or _same_text(line, answer):
        return line.strip("* \n").removesuffix(".")
    # "$3$ or $4$" is a hedge or a list, and its last part alone is neither.
    if len(pieces) > 4 and re.fullmatch(r"[\s,]*(or|and|or maybe)?\s*", pieces[-3]):
        return ", ".join(pieces[1::2])
    return pieces[-2].strip().removesuffix(".")


def _same_text(given: str, answer: str) -> bool:
    given, answer = ("".join(normalise(x).split()).removesuffix(".") for x in (given, answer))
    return bool(given) and given == answer and not is_number(given)  # "1 2" is not 12


def _after_working(text: str) -> str:
    """What "x = 3 + 4 = 7 eggs" comes to: "7 eggs"."""
    *sides, last = text.split("=")
    while sides and _SIDE.fullmatch(sides[0]):
        sides.pop(0)
    return "=".join([*sides, last]).lstrip()
