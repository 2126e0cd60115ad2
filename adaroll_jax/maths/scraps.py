"""Reads a response of a few characters, which is all that a byte-level model such as `tiny` writes.

Such a model sets stray bytes around its digits, and learns nothing if they cost it every reward.
So here, and nowhere else, a number may touch a letter or a symbol that means nothing.
"""

import re
from fractions import Fraction

LONGEST_SCRAP = 5  # characters

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:(?:\d+ )?\d+/\d+|(?:\d,\d{3}|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d+)?)"
)
_PART_BEFORE = re.compile(r"(?:(?:[\^±√]|\\pm|\+/|\d *[-+*/])[ {(]*|\d[:.]|(?<![\d.,])\d+ )\Z")
_PART_AFTER = re.compile(r" *(?:[\^√π²³]|\\pi|pi\b|[-+*/] *\d)|[:.]\d")
# With nothing stray about them, these are a mark, a formula, a bound or a denial.
_DELIBERATE = re.compile(
    r"(?:####|A:).*|.*\$[^$]*\d[^$]*\$.*|not \d|[xyn]? ?(?:[<>≤≥]=?|≠|!=) ?-?\d+"
    r"|-?\d+[xyni](?:[-+/]\d+)?|(?:[xyn]|pi|π) ?[-+*/] ?\d+|\d+ ?[-+*/] ?[xyn]"
)
_SIGNS = str.maketrans({"−": "-", "–": "-", "×": "*", "÷": " / ", "\u00a0": " ", "\u202f": " "})
_MARKUP = re.compile(r"\\?[$€£%]|\\[!()\[\]]|°|\*\*(?!\d)|(?<!\d)\*\*")


def is_scrap(response: str) -> bool:
    return len(response) <= LONGEST_SCRAP and not _DELIBERATE.fullmatch(response.strip(" \n."))


def last_number(scrap: str) -> Fraction | None:
    """The last number, unless it is a part of a calculation, a power or a time."""
    text = _MARKUP.sub("", re.sub(r"\\[ ,;]|(?<=\d)~", " ", scrap))
    text = re.sub(r"(?<=\d) x (?=\d)", "*", text).translate(_SIGNS)
    *_, number = None, *_NUMBER.finditer(text)
    if not number:
        return None
    if _PART_BEFORE.search(text, 0, number.start()) or _PART_AFTER.match(text, number.end()):
        return None
    try:
        size = sum(map(Fraction, number[0].removeprefix("-").replace(",", "").split()), Fraction())
    except ZeroDivisionError:
        return None
    return -size if number[0].startswith("-") else size
