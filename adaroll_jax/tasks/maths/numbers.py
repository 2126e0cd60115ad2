"""Reads numbers in prose and LaTeX exactly, as fractions. Nothing is evaluated."""

import re
from fractions import Fraction

_LONGEST = 200  # characters; anything longer is not read as a number
_WINDOW = 60  # characters either side of a number that can change what it means

NUMBER = (
    r"(?:(?<![\w)])-)?"  # a sign, and not a hyphen or a subtraction
    r"(?:(?:\d+ )?\d+/\d+"  # 1/2, 2 1/2
    r"|(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d{1,3}(?!\d))?)"
)
FACTOR = (
    r"(?:(?:hundred|thousand|[mb]illion|trillion|dozen)s?|pi|squared|cubed"
    r"|and a half|halves|(?:third|fourth|fifth|eighth|tenth)s)\b"
)

# In order: each spelling, and the plain one that it becomes.
_SPELLINGS = [
    (r"[−–]", "-"),
    (r"\{,\}|(?<=\d)\\,(?=\d{3})", ","),
    (r"\\[ ,;]|[\u00a0\u202f]|(?<=\d)~", " "),
    (
        r"(?<=\d)( *\\(?:text|mathrm)\{ *(?![eik])[a-zA-Z] *\})",
        "",
    ),  # a unit; bare, it would be a variable
    (r"(\\[dt]?frac) *(\d) *(\d)", r"\1{\2}{\3}"),
    (r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r" \1"),
    (r"(?<=\d) *\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2"),
    (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"\\?[$€£%]|\\[!()\[\]]|\^(?:\\circ|\{\\circ\})|°|\*\*(?!\d)|(?<!\d)\*\*", ""),
    (r"(\d *(?:[ck]?m|ft|in))\^(?:[23]|\{[23]\})", r"\1"),
    (r"\\times|\\cdot|×|(?<=\d) x (?=\d)", "*"),
    (r"\\div|÷", " / "),
]
# What makes a number only a part of the answer: a power, a root, an operation, a time.
_PART_BEFORE = re.compile(
    r"(?:(?:[\^±√]|\\pm|\+/|\\sqrt|\d *[-+*/])[ {(]*|\d[:.]|(?<![\d.,])\d{1,3} )\Z"
)
_PART_AFTER = re.compile(rf" *(?:[\^√π²³]|\\sqrt|\\pi|{FACTOR}|[-+*/] *\d)|[:.]\d| \d{{3}}\b")
_SIDE = re.compile(r" *[a-zA-Z]\w* *|[-+*/().,\d ]+")  # of an equation: a name, or arithmetic
_SHORT_UNIT = r"(?:[ckm]m|[km]g|m[lLi]|ft|in|lb|oz|hr|sq)\b"  # other pairs of letters are variables
_UNIT = re.compile(rf"(?<=\d) +(?!{FACTOR}|or\b)(?:{_SHORT_UNIT}|[a-zA-Z]{{3}})[a-zA-Z ]*\Z")
# "3 or 4", "3, 4, or 5" and "3 eggs or 4 eggs", but not "120 minutes or 2 hours".
_HEDGE = re.compile(
    rf"{NUMBER}( \w+)?(?:, {NUMBER})*,? or (?:maybe |perhaps |possibly )?{NUMBER}(?(1)\1)"
)


def normalise(text: str) -> str:
    """Without currency signs and markup, and with one spelling for each sign and operation."""
    for spelling, plain in _SPELLINGS:
        text = re.sub(spelling, plain, text)
    return text


def value_of(text: str) -> Fraction | None:
    """The number that the whole of a normalised text spells."""
    text = text.strip().removesuffix(".")
    if len(text) > _LONGEST or not re.fullmatch(NUMBER, text):
        return None
    try:
        size = sum(map(Fraction, text.removeprefix("-").replace(",", "").split()), Fraction())
    except ZeroDivisionError:
        return None
    return -size if text.startswith("-") else size


def number_in(prose: str, which: int) -> Fraction | None:
    """The first (0) or last (−1) number of a normalised text, if it stands alone."""
    numbers = list(re.finditer(NUMBER, prose))
    if not numbers:
        return None
    start, end = numbers[which].span()
    first, last = max(start - _WINDOW, 0), end + _WINDOW
    if (
        end - start > _LONGEST  # first, since the search for a hedge is quadratic in its length
        or _PART_BEFORE.search(prose, first, start)
        or _PART_AFTER.match(prose, end, last)
        or any(h.start() <= start < h.end() for h in _HEDGE.finditer(prose, first, last))
    ):
        return None
    return value_of(prose[start:end])


def plain_number(formula: str) -> Fraction | None:
    """The number that a formula comes to, if it ends in one with at most a unit."""
    return value_of(_UNIT.sub("", after_working(normalise(formula).strip())))


def after_working(text: str) -> str:
    """What "x = 3 + 4 = 7 eggs" comes to: "7 eggs"."""
    *sides, last = text.split("=")
    while sides and _SIDE.fullmatch(sides[0]):
        sides.pop(0)
    return "=".join([*sides, last]).lstrip()
