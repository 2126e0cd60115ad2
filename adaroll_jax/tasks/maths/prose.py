"""Finds the final answer of a response that boxes none."""

import re
from fractions import Fraction

from adaroll_jax.tasks.maths.numbers import (
    NUMBER,
    after_working,
    normalise,
    number_in,
    plain_number,
)

_MARKER = re.compile(r"####|(?i:\banswer(?: is\b:?| ?:))|(?m:^)A:(?=[^\n]*+\s*+\Z)")
_LIST_ITEM = re.compile(r"\d+[.)] +\w")
_LIST = re.compile(rf"{NUMBER}(?:, {NUMBER})+\.?")
_MATHS = re.compile(r"(?<!\\)\$\$?|\\[()\[\]]")  # what opens or closes it
# Told from prices, as in "$5 and $6", by having no space inside its dollars and no digit after.
_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$(?!\s)([^$\n]+)(?<![\s\\])\$(?!\d)"
    r"|\\[(\[]((?:[^\\]|\\[^()\[\]]){1,1000}+)\\[)\]]"
)


def final_number(response: str) -> Fraction | None:
    """The number straight after the last marker, or else the last one, if it stands alone."""
    response = normalise(response)
    rest = _after_marker(response)
    if rest is None:
        return number_in(response, -1)
    line = rest.partition("\n")[0]
    stated = after_working(line)
    if _LIST.fullmatch(stated):
        return None
    # A marker may only open a heading, a list or more reasoning.
    if re.match(NUMBER, stated) and (line == rest or not _LIST_ITEM.match(stated)):
        return number_in(stated, 0)
    return number_in(rest, -1)


def final_calculation(response: str) -> str | None:
    """The formula that holds that number, where the number is only a part of its value."""
    rest = _after_marker(response)
    formula = _FORMULA.match(rest.lstrip("* \n")) if rest else None
    if not formula and not (rest and re.match(NUMBER, normalise(rest).lstrip())):
        *_, formula = None, *_FORMULA.finditer(rest or response)
        if formula and re.search(r"\d", formula.string[formula.end() :]):
            return None
    text = "".join(formula.groups("")).strip().removesuffix(".") if formula else ""
    is_plain = plain_number(text.rpartition("=")[2]) is not None
    return text if re.search(r"\d", text) and not is_plain else None


def final_line(response: str) -> str:
    """What follows the last marker on its line, or else all of it."""
    rest = _after_marker(response)
    line = response if rest is None else rest.lstrip("* \n").partition("\n")[0]
    return line.strip("* \n").removesuffix(".")


def final_formula(response: str) -> str:
    """The last formula of `final_line`, or else of what follows it, or else the line itself."""
    line = final_line(response)
    text = line if len(_MATHS.findall(line)) > 1 else _after_marker(response) or line
    pieces = _MATHS.split(text)  # the odd ones are maths
    if len(pieces) < 3:
        return line
    # "$3$ or $4$" is a hedge or a list, and its last part alone is neither.
    if len(pieces) > 4 and re.fullmatch(r"[\s,]*(or|and|or maybe)?\s*", pieces[-3]):
        return ", ".join(pieces[1::2])
    return pieces[-2].strip().removesuffix(".")


def _after_marker(response: str) -> str | None:
    markers = list(_MARKER.finditer(response))
    return response[markers[-1].end() :].strip() if markers else None
