"""The default grader: finds a response's final answer and compares it with the right one.

Numbers are compared exactly, as fractions. Nothing is evaluated, so no answer can hang it.
"""

import re
from fractions import Fraction

_LONGEST_NUMBER = 200  # characters; anything longer is compared as text
_NUMBER = r"-?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:/\d+)?"
_NUMBER_IN_PROSE = re.compile(rf"(?<![\w.)]){_NUMBER}|(?<=[a-z)]){_NUMBER.removeprefix('-?')}")
_MARKER = re.compile(r"####|^A:|\banswer(?: is\b:?|\s*:)", re.IGNORECASE | re.MULTILINE)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_DECORATION = re.compile(r"\\?[$€£%]|\\[!,()\[\]]|\*\*(?!\d)|(?<!\d)\*\*")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}")
_OR = r"\s*,?\s*\bor\b(?: (?:maybe|perhaps|possibly))?\s*"
_FACTOR = r"(?:hundred|thousand|[mb]illion|trillion|dozen|pi|squared|cubed)\b"
# What makes a number only a part of the answer: an alternative, a power, a root, a product.
_PARTIAL_BEFORE = re.compile(
    rf"(?:\d{_OR}|(?:[\^±√]|\\pm|\+/|\\sqrt|\d\s*[+*/×]|\d\s*-|\de)[\s{{(]*)$"
)
_PARTIAL_AFTER = re.compile(
    rf"{_OR}-?\d|\s*(?:\^(?!\{{?\\circ)|\\sqrt|\\pi|[√π²³]|{_FACTOR}|[-+*/×]\s*\d)|e-?\d"
)


def grade(response: str, answer: str) -> int:
    """1 if the final answer of `response` is `answer`, else 0.

    The final answer is the last `\\boxed{}`; or else what follows the last "####", "Answer:" or
    "the answer is"; or else the last number.
    """
    response, answer = _normalise(response), _normalise(answer)
    value = _value(answer)
    if "\\boxed{" in response:
        boxed = _last_boxed(response)
        if value is None:
            return int(_same_text(boxed, answer))
        return int(_value(_without_unit(boxed.rpartition("=")[2])) == value)

    markers = list(_MARKER.finditer(response))
    stated = response[markers[-1].end() :].strip().partition("\n")[0] if markers else response
    if value is None:
        return int(_same_text(stated, answer))
    if markers and re.search(r"\d", stated):
        return int(_number_in(stated.rpartition("=")[2], 0) == value)
    return int(_number_in(response[markers[-1].end() :] if markers else response, -1) == value)


def is_number(answer: str) -> bool:
    """Whether `grade` compares this answer by value, and not as text."""
    return _value(_normalise(answer)) is not None


def _normalise(text: str) -> str:
    text = text.replace("−", "-").replace("{,}", ",")
    return _DECORATION.sub("", _FRACTION.sub(r"\1/\2", _TEXT.sub(r"\1", text)))


def _same_text(given: str, answer: str) -> bool:
    given, answer = ("".join(text.split()).removesuffix(".") for text in (given, answer))
    return bool(given) and given == answer


def _value(text: str) -> Fraction | None:
    """The number that the whole of `text` spells."""
    text = text.strip().removesuffix(".")
    if len(text) > _LONGEST_NUMBER or not re.fullmatch(_NUMBER, text):
        return None
    numerator, slash, denominator = text.replace(",", "").partition("/")
    if slash and not int(denominator):
        return None
    return Fraction(numerator) / int(denominator or 1)


def _without_unit(text: str) -> str:
    number, _, unit = text.strip().partition(" ")
    is_unit = re.fullmatch(rf"\s*(?!{_FACTOR}|or\b)[a-zA-Z]{{2}}[a-zA-Z ]*", unit)
    return number if is_unit else text


def _last_boxed(response: str) -> str:
    """The last box's contents; empty if it is never closed."""
    inside = response.rpartition("\\boxed{")[2]
    depth = 1
    for end, character in enumerate(inside):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return inside[:end]
    return ""


def _number_in(text: str, which: int) -> Fraction | None:
    """The first (0) or last (−1) number of some prose, if it stands alone."""
    numbers = list(_NUMBER_IN_PROSE.finditer(text))
    if not numbers:
        return None
    start, end = numbers[which].span()
    before, after = text[max(start - 40, 0) : start], text[end : end + 40]
    if _PARTIAL_BEFORE.search(before) or _PARTIAL_AFTER.match(after):
        return None
    return _value(text[start:end])
