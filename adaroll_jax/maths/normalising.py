"""Takes an answer apart, in the same way whether it is a gold or a response's."""

import functools
import re
from fractions import Fraction
from typing import NamedTuple

from adaroll_jax.maths import wording
from adaroll_jax.maths.numbers import value_of, with_plain_decimals
from adaroll_jax.maths.spelling import UPRIGHT, respell
from adaroll_jax.maths.units import has_variable, split_unit


class Normalised(NamedTuple):
    """An answer such as `(B) x = 2.5 cm`: its formula, and what only labels that formula."""

    formula: str
    value: Fraction | None  # if the formula is a plain number
    name: str
    measures: frozenset[str]
    choice: str
    whole: str  # respelled, with nothing taken off


_VARIABLE = r"(?:[a-zA-Z]|\\[a-z]+)(?:\s?,\s?[a-z])*"
_DOMAIN = r"(?:\s?\\in\s?\\mathbb\{[A-Z]\}(?:\^\+|\^\{\+\})?|\sin\s(?:R|\\mathbb\{R\}|the reals))"
_KIND = r"(?:(?:real|positive|natural|integer|number|value|of)s?\b\s?)*"
# A domain restates the question. A condition such as "for all x > 5" changes the answer.
_FOR_ALL = (
    rf"(?:\bfor\s(?:all|every|any|each)\b|\\forall)\s?{_KIND}"
    rf"(?:n\s?\\ge\s?[01]|{_VARIABLE}{_DOMAIN}?)?"
)
_QUANTIFIER = re.compile(rf"[\s,;]*(?:{_FOR_ALL}|\(\s?{_FOR_ALL}\s?\))$|^{_FOR_ALL}\s?[,:]\s?")
_SYMBOL = (
    r"(?:\\(?:vec|hat|bar|overline|overrightarrow|tilde)\{\\?\w+\}|\\?[A-Za-z]+)"
    r"(?:_(?:\{[^{}]*\}|\\?\w+)|'|\^\{-1\}|\^\\cdot)*+(?:\([^()]*\)|\[\w+\])?"
)
_NAME = re.compile(
    rf"(?![a-z]{{2}}$|[xyz]{{3}}$|\\{wording.FUNCTIONS})(?:m?\\(?:angle|Delta|triangle))?{_SYMBOL}"
    rf"|\({_SYMBOL}(?:,{_SYMBOL})+\)|\\frac\{{d\w\}}\{{d\w\}}|d\w/d\w|\|[A-Z]+\||\[[A-Z]+\]"
)
_EQUALS = re.compile(r":?=|\\approx(?![a-z])")
_MEMBER = re.compile(r"([a-zA-Z]|\\[a-z]+)\s?\\in(?![a-z])\s?(?!.*(?:\\in\b|[<>]))")
_COMMA = re.compile(r"(?:[,;]\s?)?\b(?:or|and)\b|[,;]")
_INEQUALITY = re.compile(r"[<>]|\\(?:le|ge|ne|in)(?![a-z])")


@functools.lru_cache(maxsize=4096)  # a gold is met once for each rollout
def normalise(text: str) -> Normalised:
    whole = respell(text)
    spaced = whole.replace(UPRIGHT, " ")
    choice, rest = wording.split_choice(spaced)
    start = spaced.rfind(rest)  # the same part of `whole` still shows what was set as text
    rest = _QUANTIFIER.sub("", whole[start : start + len(rest)]).strip()

    names, formulas, measures = zip(*map(_item, _items(rest)), strict=True)
    if len(set(names) - {""}) < 2:
        name = max(names)
        distinct = {squeezed(x) if value_of(x) is None else value_of(x): x for x in formulas}
        formula = formulas[0] if len(distinct) == 1 else ", ".join(formulas)  # 1/2 or 0.5
    else:  # x = 1, y = 2 is the point (1, 2)
        pairs = list(zip(names, formulas, strict=True))
        if all(len(name) == 1 for name in names):
            pairs.sort()
        name, formula = (f"({','.join(column)})" for column in zip(*pairs, strict=True))
    if formula == r"\mathbb{R}":
        formula = r"(-\infty,\infty)"
    return Normalised(formula, value_of(formula), name, frozenset().union(*measures), choice, whole)


def squeezed(text: str) -> str:
    """Without spacing, but for a space between digits: "1 2" is not 12."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.split()))


def has_words(formula: str) -> bool:
    """To algebra a word is a product, so anagrams would match and "not 0" would be 0."""
    letters = re.findall(r"(?<![\\{A-Za-z])[A-Za-z]+", re.sub(r"\band\b|such that", "", formula))
    return any(map(wording.is_word, letters))


def _items(text: str) -> list[str]:
    """The members of a list. Inequalities stay together, since "or" and "and" differ there."""
    if _INEQUALITY.search(text):
        return [text]
    masked = _outside_brackets(text)
    if not re.search(r"\d{4},|,\d{4}|,\d{1,2}(?!\d)", masked):  # or else no comma groups digits
        masked = re.sub(r"(?<=\d),(?=\d{3})", "#", masked)
    return _split(text, masked, _COMMA)


def _item(text: str) -> tuple[str, str, frozenset[str]]:
    name, text = _split_name(text)
    text, measures = split_unit(text)
    text = " ".join(text.split())
    if re.fullmatch(r"\{[^{}]*\}", text):
        text = rf"\{text[:-1]}\}}" if re.search("[,|:]", text) else text[1:-1].strip()
    return name, with_plain_decimals(text), measures


def _split_name(text: str) -> tuple[str, str]:
    """An equation stands for its last side only if the others are a name or working."""
    if member := _MEMBER.match(text):
        return member[1], text[member.end() :]
    *sides, last = _split(text, _outside_brackets(text), _EQUALS)
    if not sides or _INEQUALITY.search(sides[0]):
        return "", text
    if len(sides) > 1 and r"\approx" in text and value_of(sides[-1]) is not None:
        last = sides.pop()  # the exact value, and not its rounding
    name = squeezed(sides[0])
    if _NAME.fullmatch(name) and not (len(name) == 1 and re.search(rf"(?<![a-z\\]){name}\b", last)):
        is_phrase = has_words(sides[0])
        if not (is_phrase and wording.qualifies(sides[0], "")):
            return "" if is_phrase else re.sub(r"[\\{}]", "", name), last
    is_working = not has_variable(sides[-1]) and not has_variable(split_unit(last)[0])
    return "", last if is_working else text


def _outside_brackets(text: str) -> str:
    """The text with whatever is inside brackets blanked out."""
    depth, shown = 0, []
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        shown.append("#" if depth > 0 else character)
    return "".join(shown)


def _split(text: str, masked: str, separator: re.Pattern[str]) -> list[str]:
    cuts = [0, *(edge for found in separator.finditer(masked) for edge in found.span()), len(text)]
    return [text[start:end].strip() for start, end in zip(cuts[::2], cuts[1::2], strict=True)]
