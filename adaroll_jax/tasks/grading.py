"""The default grader: finds a response's final answer and compares it with the right one."""

import re

from adaroll_jax.tasks.numbers import FACTOR, NUMBER, normalise, number_in, value_of

_MARKER = re.compile(r"####|(?i:\banswer(?: is\b:?| ?:))|(?m:^)A:(?=[^\n]*\s*\Z)")
_SIDE = re.compile(r" *[a-zA-Z]\w* *|[-+*/().,\d ]+")  # of an equation: a name, or arithmetic
_LIST_ITEM = re.compile(r"\d+[.)] +\w")
_UNIT = re.compile(rf"(?<=\d) +(?!{FACTOR}|or\b)[a-zA-Z]{{2}}[a-zA-Z ]*\Z")


def grade(response: str, answer: str) -> int:
    """1 if the final answer of `response` is `answer`, else 0.

    The final answer is the last `\\boxed{}`; or else the number straight after the last "####",
    "Answer:", "the answer is" or a closing line's "A:"; or else the last number.
    """
    response, answer = normalise(response), normalise(answer)
    value = value_of(answer)
    if "\\boxed{" in response:
        boxed = _last_boxed(response).strip()
        if value is None:
            return int(_same_text(boxed, answer))
        return int(value_of(_UNIT.sub("", _after_working(boxed))) == value)

    markers = list(_MARKER.finditer(response))
    rest = response[markers[-1].end() :].strip() if markers else response
    line = rest.partition("\n")[0] if markers else response
    if value is None:
        return int(_same_text(line, answer))
    stated = _after_working(line)
    # A marker may only open a heading, a list or more reasoning.
    if markers and re.match(NUMBER, stated) and (line == rest or not _LIST_ITEM.match(stated)):
        return int(number_in(stated, 0) == value)
    return int(number_in(rest, -1) == value)


def is_number(answer: str) -> bool:
    """Whether `grade` compares this answer by value, and not as text."""
    return value_of(normalise(answer)) is not None


def _same_text(given: str, answer: str) -> bool:
    given, answer = ("".join(text.split()).removesuffix(".") for text in (given, answer))
    return bool(given) and given == answer


def _after_working(text: str) -> str:
    """What "x = 3 + 4 = 7 eggs" comes to: "7 eggs"."""
    *sides, last = text.split("=")
    while sides and _SIDE.fullmatch(sides[0]):
        sides.pop(0)
    return "=".join([*sides, last]).lstrip()


def _last_boxed(response: str) -> str:
    """The last box's contents; empty if it is never closed."""
    inside = response.rpartition("\\boxed{")[2]
    depth = 1
    for end, character in enumerate(inside):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return inside[:end]
    return ""
