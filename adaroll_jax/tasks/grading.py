"""The grader's quick part: finds a response's final answer, and settles what needs no algebra."""

import re
from fractions import Fraction
from typing import NamedTuple

from adaroll_jax.tasks.boxes import last_boxed
from adaroll_jax.tasks.numbers import FACTOR, NUMBER, normalise, number_in, value_of

LONGEST_FORMULA = 1000  # characters; a longer one matches only the same text

_MARKER = re.compile(r"####|(?i:\banswer(?: is\b:?| ?:))|(?m:^)A:(?=[^\n]*+\s*+\Z)")
_SIDE = re.compile(r" *[a-zA-Z]\w* *|[-+*/().,\d ]+")  # of an equation: a name, or arithmetic
_LIST_ITEM = re.compile(r"\d+[.)] +\w")
_SHORT_UNIT = r"(?:[ckm]m|[km]g|m[lLi]|ft|in|lb|oz|hr|sq)\b"  # other pairs of letters are variables
_UNIT = re.compile(rf"(?<=\d) +(?!{FACTOR}|or\b)(?:{_SHORT_UNIT}|[a-zA-Z]{{3}})[a-zA-Z ]*\Z")
_MATHS = re.compile(r"(?<!\\)\$\$?|\\[()\[\]]")  # what opens or closes it
# Told from prices, as in "$5 and $6", by having no space inside its dollars and no digit after.
_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$(?!\s)([^$\n]+)(?<![\s\\])\$(?!\d)"
    rf"|\\[(\[]((?:[^\\]|\\[^()\[\]]){{1,{LONGEST_FORMULA}}}+)\\[)\]]"
)
_LIST = re.compile(rf"{NUMBER}(?:, {NUMBER})+\.?")
_WORD = re.compile(r"\(?([a-zA-Z]+)\)?")
_IN_A_BASE = re.compile(r"([0-9A-Z]*[0-9][0-9A-Z]*)_\{?\d+\}?")


class Formulas(NamedTuple):
    """Two pieces of LaTeX that only algebra can compare."""

    given: str
    answer: str


def quick_verdict(response: str, answer: str) -> int | Formulas:
    """1 if the final answer of `response` is `answer`, 0 if it is not, or what is left to compare.

    The final answer is the last `\\boxed{}`; or else what comes straight after the last "####",
    "Answer:", "the answer is" or a closing line's "A:"; or else the last number or formula.
    """
    # Long runs of blanks mean nothing, and would make the patterns below quadratic.
    response = re.sub(r"\s{16,}", lambda run: "\n" if "\n" in run[0] else " ", response)
    answer = last_boxed(answer) or answer
    value, given = value_of(normalise(answer)), last_boxed(response)
    if given is None:
        given = _formula_in_prose(response, answer) if value is None else _final_formula(response)
    if given is None:
        return int(_number_in_prose(normalise(response)) == value)

    if _same_text(given, answer):
        return 1
    if value is not None and (stated := _plain_number(given)) is not None:
        return int(stated == value)
    words = [_WORD.fullmatch(_squeezed(text)) for text in (given, answer)]
    if words[0] and words[1]:  # to algebra they are products, and every anagram would match
        return int(words[0][1].lower() == words[1][1].lower())
    if not given or max(len(given), len(answer)) > LONGEST_FORMULA:
        return 0
    return Formulas(given, answer)


def grade(response: str, answer: str) -> int:
    """`quick_verdict` alone: what it cannot settle is wrong."""
    return int(quick_verdict(response, answer) == 1)


def _plain_number(formula: str) -> Fraction | None:
    return value_of(_UNIT.sub("", _after_working(normalise(formula).strip())))


def _final_formula(response: str) -> str | None:
    """The formula in which prose ends its answer, unless that comes to a plain number."""
    rest = _after_marker(response)
    formula = _FORMULA.match(rest.lstrip("* \n")) if rest else None
    if not formula and not (rest and re.match(NUMBER, normalise(rest).lstrip())):
        *_, formula = None, *_FORMULA.finditer(rest or response)
        if formula and re.search(r"\d", formula.string[formula.end() :]):
            return None
    text = "".join(formula.groups("")).strip().removesuffix(".") if formula else ""
    is_plain = _plain_number(text.rpartition("=")[2]) is not None
    return text if re.search(r"\d", text) and not is_plain else None


def _after_marker(response: str) -> str | None:
    markers = list(_MARKER.finditer(response))
    return response[markers[-1].end() :].strip() if markers else None


def _number_in_prose(response: str) -> Fraction | None:
    rest = _after_marker(response)
    if rest is None:
        return number_in(response, -1)
    line = rest.partition("\n")[0]
    stated = _after_working(line)
    if _LIST.fullmatch(stated):
        return None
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
    """A question that names a base does not ask for it to be written: 52 matches 52_8."""
    given, answer = _squeezed(given), _squeezed(answer)
    in_a_base = _IN_A_BASE.fullmatch(answer)
    return bool(given) and given in (answer, in_a_base and in_a_base[1])


def _squeezed(text: str) -> str:
    """Without markup or spacing, but for a space between digits: "1 2" is not 12."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(normalise(text).split())).removesuffix(".")


def _after_working(text: str) -> str:
    """What "x = 3 + 4 = 7 eggs" comes to: "7 eggs"."""
    *sides, last = text.split("=")
    while sides and _SIDE.fullmatch(sides[0]):
        sides.pop(0)
    return "=".join([*sides, last]).lstrip()
