"""Finds where a response states its final answer. It never sees the gold.

Every search over the whole response is linear. What it hands on is at most `PASSAGE` characters,
unless it is the contents of a box.
"""

import re
from enum import Enum, auto
from typing import NamedTuple

from adaroll_jax.base.thinking import spoken
from adaroll_jax.maths import prose, wording

PASSAGE = 1500  # characters
_NEARBY = 100  # characters either side of a mark that can change what it means


class Place(Enum):
    """Where the answer is in a statement."""

    WHOLE = auto()
    START = auto()
    END = auto()


class Statement(NamedTuple):
    """The part of a response that holds its final answer."""

    text: str
    place: Place


class Box(NamedTuple):
    """What a box or a pair of tags holds, and where it starts and ends in its text."""

    contents: str
    start: int
    end: int


_NOTHING = Statement("", Place.WHOLE)
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped one is only a symbol
_BARE = re.compile(r"[^$\s]++(?=\$)")  # $\boxed 2$
_TAG = re.compile(r"<(/?)(?:final_)?answer>", re.IGNORECASE)
_PHRASE = re.compile(
    r"(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))"
    r"(?:(?: to (?:the|this|your) (?:question|problem))? (?:is|(?:must|should|would|will) be)\b"
    r"(?:\*{0,2}:)?|\*{0,2} ?[:=：]))"  # noqa: RUF001
    r"|(?im:^[#* ]{0,8}(?:final )?answer[* ]{0,4}$)"
    r"|(?m:^)A:(?=[^\n]*+\s*+\Z)"
    r"|(?<!#)(?P<hashes>####)(?!#)"
)
# Markdown's "####" opens a heading, and GSM8K's gives an answer.
_NUMBERED_TITLE = r" *(?:\**[A-Z][a-z]+ \d+\b(?![.,]\d)|\d+(?:[.)] +\w|:? +[A-Z][a-z]+ \w))"
_NUMBERED_HEADING = re.compile(rf"^#{{1,6}}{_NUMBERED_TITLE}.*", re.MULTILINE)
_WORDED = re.compile(r"[^\n]*?(?<![\\{a-zA-Z])(?!sqrt)[A-Za-z][a-z]{2}")
_ASIDE = re.compile(rf"^[#*_ (]{{0,8}}(?:\d[.)] )?{wording.ASIDE}", re.IGNORECASE | re.MULTILINE)
_DECORATION = r"(?:[\s$*,~]|\\[()\[\] ,;]|\\q?quad|\\text|[{}])*+"
_BETWEEN_ITEMS = re.compile(
    rf"{_DECORATION}(?:(?:and|{wording.OR}){_DECORATION}(?:[a-z] ?= ?{_DECORATION})?)?"
)
_OR_ANOTHER = re.compile(
    rf"[$*,( ]*(?:\\\) *)?{wording.OR} +\$?(-?\d+(?:\.\d+)?)\$?\)?(?:\.?$|\. )"
)


def final_statement(response: str, strict: bool) -> Statement | None:
    """The last marked answer outside the thinking, or else, unless `strict`, the closing text."""
    text = spoken(response)
    tagged, boxed = _tagged(text), _boxes(text)
    if tagged and (not boxed or boxed[-1].start < tagged[-1].end):
        enclosed, statement = tagged[-1], _in_tags(_listed(text, tagged))
    elif boxed:
        enclosed, statement = boxed[-1], Statement(_listed(text, boxed), Place.WHOLE)
    else:
        return _after_phrase(text, strict) or (None if strict else _closing(text))

    # A remark about "the answer" often follows a box, so only a new value replaces it.
    rest = text[enclosed.end :]
    retraction = max((found.end() for found in wording.RETRACTION.finditer(rest)), default=0)
    later = _after_phrase(rest if retraction else _before_aside(rest, 0), strict=True)
    if later and later.place is Place.START and prose.opens_with_value(later.text):
        return later
    if retraction and re.search(r"\d", rest[retraction:]):
        return None if strict else _closing(rest[retraction:])
    if wording.DENIES_A_MARK.search(text, max(enclosed.start - _NEARBY, 0), enclosed.start):
        return None
    if other := _OR_ANOTHER.match(text[enclosed.end : enclosed.end + _NEARBY]):
        return Statement(f"{statement.text} or {other[1]}", statement.place)
    return statement


def enclosed_answer(gold: str) -> str:
    """A gold without the tags or the box that it came in."""
    for find in (_tagged, _boxes):
        if found := find(gold):
            gold = _listed(gold, found) or gold
    return gold.strip()


def last_boxed(text: str) -> str | None:
    """The last box's contents: empty if it is never closed, and None if there is no box."""
    found = _boxes(text)
    return found[-1].contents if found else None


def _boxes(text: str) -> list[Box]:
    """In order. A box that is not closed before the next one opens is empty."""
    openings = list(_BOX.finditer(text))
    limits = [opening.start() for opening in openings[1:]] + [len(text)]
    return [_read_box(text, *box) for box in zip(openings, limits, strict=False)]


def _read_box(text: str, opening: re.Match[str], limit: int) -> Box:
    start, inside = opening.span()
    if text.startswith("{", inside):
        depth = 0
        for brace in _BRACE.finditer(text, inside, limit):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if depth == 0:
                return Box(text[inside + 1 : brace.start()].strip(), start, brace.end())
    elif bare := _BARE.match(text, inside, limit):
        return Box(bare[0], start, bare.end())
    return Box("", start, limit)


def _tagged(text: str) -> list[Box]:
    """A stop string may have taken the last closing tag."""
    tags = list(_TAG.finditer(text))
    limits = [tag.span() for tag in tags[1:]] + [(len(text), len(text))]
    return [
        Box(text[tag.end() : closing].strip(), tag.start(), end)
        for tag, (closing, end) in zip(tags, limits, strict=False)
        if not tag[1]
    ]


def _in_tags(contents: str) -> Statement:
    if found := _boxes(contents):
        return Statement(_listed(contents, found), Place.WHOLE)
    if len(contents) > PASSAGE or prose.is_one_formula(contents):
        return Statement(contents, Place.WHOLE)
    return _after_phrase(contents, strict=False) or _stated(contents, strict=False)


def _listed(text: str, found: list[Box]) -> str:
    """The last box with those that run into it: two boxes in one breath are a list or a hedge."""
    first = len(found) - 1
    while first and found[first - 1].contents:
        gap = text[found[first - 1].end : found[first].start]
        is_new_line = "\n" in gap and not re.search("or|and|,", gap)
        if is_new_line or len(gap) > _NEARBY or not _BETWEEN_ITEMS.fullmatch(gap):
            break
        first -= 1
    return ", ".join(dict.fromkeys(box.contents for box in found[first:]))


def _after_phrase(text: str, strict: bool) -> Statement | None:
    """What follows the last phrase that gives an answer, and is no heading or remark."""
    phrases = list(_PHRASE.finditer(text))
    for phrase in reversed(phrases):
        start, end = phrase.span()
        before, after = text[max(start - _NEARBY, 0) : start], text[end : end + _NEARBY]
        if phrase["hashes"] and _is_heading(after, is_only_mark=len(phrases) == 1):
            continue
        if wording.REMARK.match(after) or wording.CHECKING.search(before):
            continue
        first_word = end + len(re.split(r"[^*:\s]", after)[0])  # which may be the answer "No"
        if wording.doubts(before) or wording.RETRACTION.search(text, first_word + 1):
            return _NOTHING
        return _stated(text[end:], strict, is_predicate=phrase[0].endswith((" is", " be")))
    return None


def _is_heading(after: str, is_only_mark: bool) -> bool:
    """Words may be a title, the more so with text below them or another mark beside them."""
    if re.match(_NUMBERED_TITLE, after):
        return True
    if not _WORDED.match(after):
        return False
    has_body, is_number = "\n" in after.strip(), bool(re.match(r"[ *$-]*\d", after))
    return (has_body and not is_only_mark) if is_number else (has_body or not is_only_mark)


def _before_aside(text: str, start: int) -> str:
    """Without a closing check or note, unless that gives a final answer of its own."""
    aside = _ASIDE.search(text, start)
    if not aside or "final answer" in text[aside.start() :].lower():
        return text
    return text[: aside.start()]


def _stated(rest: str, strict: bool, is_predicate: bool = False) -> Statement:
    """A phrase may lead into a sentence, a list or more reasoning, which ends in the answer."""
    rest = rest.strip()
    opening = prose.tidy(rest[:PASSAGE])
    if prose.opens_with_answer(opening):
        return Statement(opening, Place.START)
    sentence = prose.first_sentence(opening)
    if is_predicate and prose.is_description(sentence):
        return _NOTHING
    if strict or prose.is_conclusion(sentence, opening):
        return Statement(sentence, Place.END)
    return _closing(rest)


def _closing(text: str) -> Statement:
    """The end of the text, before any check or note that follows a result."""
    if digit := re.search(r"\d", text):
        text = _before_aside(text, digit.end())
    text = _NUMBERED_HEADING.sub("", text).rstrip()
    if len(text) > PASSAGE:  # from a boundary, so that no formula is left in part
        boundary = re.compile(r"\n|[a-z]{2} (?=[a-z]{2})").search(text, len(text) - PASSAGE)
        text = text[boundary.end() :] if boundary else ""
    return Statement(prose.tidy(text), Place.END)
