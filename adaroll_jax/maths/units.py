"""Tells a unit, which leaves a value as it is, from a word or a variable that changes it."""

import re

from adaroll_jax.maths import wording
from adaroll_jax.maths.spelling import UPRIGHT

# The spellings of each measure. Any other noun is taken to name what is counted.
_MEASURES = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, nm,
    in inch inches, ft foot feet, yd yard, mi mile, acre, ha hectare,
    mg milligram, g gram, kg kilogram kilo, lb pound £, oz ounce, ton tonne,
    ml mL milliliter millilitre, l L liter litre, gal gallon, qt quart, pint, cup,
    ms millisecond, s sec second, min minute, h hr hour, day, wk week, month, yr year,
    dollar USD ¤, cent ¢, euro €, % percent, rad radian, ° deg degree,
    C Celsius celsius, F Fahrenheit fahrenheit, K kelvin, a.m., p.m.,
    N newton, J joule, kJ, W watt, kW, kWh, V volt, A amp ampere, Hz hertz, Pa pascal, kPa, atm,
    mol mole, eV, cal calorie, kcal, ohm \\Omega, rpm, mph, kph, MB, GB,
    ^2 sq square squared, ^3 cubic cubed
"""
_MEASURE_OF = {name: row.split()[0] for row in _MEASURES.split(",") for name in row.split()}
_COMPOUND = {"mph": ["mi", "h"], "kph": ["km", "h"]}
_PIECE = re.compile(r"[ap]\.m\.|\\?[A-Za-z]+|\^\{?-?\d\}?|\S")
_LONGEST = 60  # characters
_SIGNS = "¤£€¢%°"
_CURRENCY = re.compile(r"^(-?) ?([¤£€¥₹]|Rs\.?|USD) ?")
_START = re.compile(
    rf"(?<=[\w}})\].!])(?:\s+|(?<=[\d}}])(?=[A-Za-z]{{2}})|(?=[{_SIGNS}])|/(?=[a-z]{{3}}|hr|kg))(?=\S)"
)
_CHANGES_THE_VALUE = re.compile(
    rf"^\W*{wording.FACTOR}|\b{wording.SCALES}"
    r"|\b(?:or|and (?:an?|one|two|three)|not|no|than|least|most"
    r"|plus|minus|root|half|if|except|unless|for (?:some|all)|wrong|incorrect|maybe|infinity)\b",
    re.IGNORECASE,
)
_LABEL = re.compile(r"\((?:|[A-Z]{2,}s|[A-Z]-[a-z]{3,})\)|[A-Z]{2,}s|[A-Z]-[a-z]{3,}|k\s?\\Omega")
_LITTLE_WORDS = {"of", "a", "an", "to", "on", "at", "in", "by"}
_NEXT_WORD = re.compile(
    rf" ?(?:(?P<factor>{wording.FACTOR})|[ap]\.m\.|[A-Za-z]+\b(?:/[a-z]+)?)(?:\^\d|[²³])?"
)


def split_unit(text: str) -> tuple[str, frozenset[str]]:
    """A respelled answer without its unit, and the measures that the unit names."""
    sign = _CURRENCY.match(text)
    text, measures = _CURRENCY.sub(r"\1", text), _measures(sign[2] if sign else "")
    for gap in _START.finditer(text, max(len(text) - _LONGEST, 0)):
        value, unit = text[: gap.start()], text[gap.end() :]
        if not re.search(r"\d|\\pi", value) or value.count("{") != value.count("}"):
            continue
        if _is_unit(unit, value, is_upright=UPRIGHT in text[gap.start() :]):
            return value, measures | _measures(unit)
    return text, measures


def measure(text: str) -> frozenset[str]:
    """The measures that an answer in prose names."""
    return _measures(re.sub(r"^\$(?=[\d.,]+$)", "¤", text))


def has_variable(text: str) -> bool:
    """Whether any letters are left, once words, units and commands are taken out."""
    text = re.sub(r"\\(?:cdot|frac|sqrt|binom|pi|overline)|\d\s[mgshL]\b", "", text)
    return any(
        not (wording.is_word(x) or (len(x) > 1 and (_measure_of(x) or x in _LITTLE_WORDS)))
        for x in re.findall(r"\\?[A-Za-z]+", text)
    )


def end_of_unit(text: str, start: int) -> int:
    """Where the measures and factors that follow a value in prose end."""
    end = start
    while word := _NEXT_WORD.match(text, start):
        name, start = word[0].strip(), word.end()
        if name == "per" and end < word.start() + 1:
            continue
        is_preposition = name == "in" and re.match(r" \S", text[start:])
        if is_preposition or name in ("A", "second") or not (word["factor"] or _measures(name)):
            break
        end = start
    return end


def _measures(unit: str) -> frozenset[str]:
    names = (re.sub("[{}-]", "", piece) for piece in _PIECE.findall(unit))
    known = (_measure_of(name) for name in names)
    found = {part for name in known if name for part in _COMPOUND.get(name, [name])}
    return frozenset(found - {"°"} if found & {"C", "F"} else found)


def _measure_of(name: str) -> str | None:
    singular = name.lower().removesuffix("s") if len(name) > 2 else name
    return _MEASURE_OF.get(name) or _MEASURE_OF.get(singular)


def _is_unit(unit: str, value: str, is_upright: bool) -> bool:
    """A lone letter is a variable, unless it is set as text or spaced after a plain number."""
    pieces = _PIECE.findall(unit)
    if _CHANGES_THE_VALUE.search(unit) or pieces[0][0] in "^/-.,*)" or pieces[0] == r"\cdot":
        return False
    if _LABEL.fullmatch(unit):
        return True
    follows_number = bool(re.fullmatch(r"[-\d.,]+(?:[eE][-+]?\d+| ?\\cdot ?10\^\S+)?", value))
    allows_letters = is_upright or unit[0] == "°" or follows_number
    is_named = False
    for piece in pieces:
        if piece[0] == "^" or piece in "()/-.,'" or piece in (r"\cdot", r"\mu"):
            continue
        if len(piece) == 1 and piece.isalpha():
            is_unit = piece not in "eikxyzn" if is_upright else bool(_measure_of(piece))
            if not ((allows_letters and is_unit) or (is_named and piece in "ahs")):
                return False
        elif not (
            _measure_of(piece)
            or wording.is_word(piece)
            or (is_named and piece in _LITTLE_WORDS)
            or (is_upright and piece.isalpha() and not re.fullmatch(wording.FUNCTIONS, piece))
        ):
            return False
        is_named = True
    return is_named
