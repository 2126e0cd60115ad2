"""Reads a number exactly, as a fraction. Nothing is evaluated.

A *scrap* is a response of a few characters, which is all that a byte-level model such as `tiny`
writes. Such a model sets stray bytes around its digits, and learns nothing if they cost it every
reward. So in a scrap, and nowhere else, a number may touch a letter or a symbol that means nothing.
"""

import re
from fractions import Fraction

_LONGEST = 200  # characters; anything longer is not read as a number

_WHOLE = r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)|\d+"
_DECIMAL = rf"(?:(?:{_WHOLE})(?:\.\d*)?|\.\d+)"
_EXPONENT = r"[-+]?\d{1,3}"
_POWER_OF_TEN = re.compile(rf"10\^(?:(\d)|\{{ ?({_EXPONENT}) ?\}})")
_SCIENTIFIC = re.compile(rf"({_DECIMAL})(?:[eE]({_EXPONENT})| ?\\cdot ?{_POWER_OF_TEN.pattern})?")
_FRACTION = re.compile(
    rf"(?:(\d+) ?(?=\\frac\{{\d)|(\d+) (?=\d))?"
    rf"(?:\\frac\{{(-?{_DECIMAL})\}}\{{(-?{_DECIMAL})\}}|({_DECIMAL})/({_DECIMAL}))"
)
_REPEATING = re.compile(
    r"(?<![\d.])(\d*)\.(\d*?) ?(?:\\(?:overline|bar) ?(?:\{(?P<bar>\d+)\}|(?P<digit>\d))"
    r"|(?P<dots>\\dot ?\{?\d\}?(?:\d*\\dot ?\{?\d\}?)?)|\((?P<brackets>\d+)\)$"
    r"|(?:(?P<one>\d)(?P=one){2,}|(?P<block>\d{2,6}?)(?P=block)+) ?\.\.\.)"
)
_E_NOTATION = re.compile(rf"(?<![\w.])(\d+\.\d+|\d+(?=E))[eE]({_EXPONENT})(?![\w.])")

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


def value_of(text: str) -> Fraction | None:
    """The number that the whole of a respelled text is."""
    if len(text) > _LONGEST:
        return None
    size = _size(re.sub(r"^(?:- ?|\+)", "", text))
    return -size if size and text.startswith("-") else size


def with_plain_decimals(text: str) -> str:
    """A formula with its repeating decimals as fractions, and its e-notation as powers of ten."""
    text = _E_NOTATION.sub(lambda found: rf"{found[1]} \cdot 10^{{{int(found[2])}}}", text)
    return _REPEATING.sub(_as_fraction, text)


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
    return value_of(number[0].replace(",", ""))


def _as_fraction(found: re.Match[str]) -> str:
    whole, fixed = found[1], found[2]
    block = re.sub(r"\D", "", "".join(found.groupdict("").values()))
    numerator = int(whole + fixed + block) - int(whole + fixed or "0")
    return rf"\frac{{{numerator}}}{{{(10 ** len(block) - 1) * 10 ** len(fixed)}}}"


def _size(text: str) -> Fraction | None:
    if found := _SCIENTIFIC.fullmatch(text):
        return _decimal(found[1]) * Fraction(10) ** int(found[2] or found[3] or found[4] or 0)
    if found := _POWER_OF_TEN.fullmatch(text):
        return Fraction(10) ** int(found[1] or found[2])
    if found := _FRACTION.fullmatch(text):
        above, below = _decimal(found[3] or found[5]), _decimal(found[4] or found[6])
        return int(found[1] or found[2] or 0) + above / below if below else None
    return None


def _decimal(text: str) -> Fraction:
    return Fraction(re.sub("[, ]", "", text))
