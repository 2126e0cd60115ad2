"""Warnings about rows that can be read, and may not mean what the maths grader takes them to."""

import collections
import logging
import re
from collections.abc import Mapping
from typing import Any

from adaroll_jax.base.errors import some_of
from adaroll_jax.data.files.csv_rows import TableRow
from adaroll_jax.data.files.rows import column_name
from adaroll_jax.data.layouts import ANSWER_NAMES, Read
from adaroll_jax.maths.finding import last_boxed
from adaroll_jax.maths.verdict import quick_grade

logger = logging.getLogger(__name__)

MOST_WORDS_IN_AN_ANSWER = 6
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_FROM_A_SPREADSHEET = re.compile(
    r"(?i)#[a-z/0_]{3,12}[!?]?|err:\d+|nan|nat|<na>"  # an error, or pandas' missing value
    rf"|\d\d?[-. ] ?{_MONTH}(?:[-. ]\d{{2,4}})?|{_MONTH}[-. ]\d{{1,4}}"  # 1/2, taken for a date
    r"|\d\d?([/.])\d\d?\1(?:\d\d){1,2}|\d{4}-\d\d-\d\d(?:[ T]00:00:00)?"
)
_DECIMAL_COMMA = re.compile(
    r"[-+€£$ ]{0,3}\d[\d. ]*+,\d++(?:e[-+]?\d+)?[^\d,]{0,20}", re.IGNORECASE
)
_SUM_LABEL = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum|average):?")
_THOUSANDS = re.compile(r"[-+€£$ ]{0,3}[1-9]\d{0,2}[,.]\d{3}[^\d,]{0,20}")
# Columns that say something about a question, and are no part of it.
_ABOUT_THE_ROW = re.compile(
    r"(?:.*_)?(?:u?u?id|idx|index|source|type|level|difficulty|subject|topic|category|subfield"
    r"|domain|split|url|ability|language|year|meta|metadata|solutions?|rationale"
    r"|explanation|generations?|cot)|extra_info"
)
_ANSWER_NAMES = {name for group in ANSWER_NAMES for name in group}
_MESSAGES = {
    "unmatched": "%d answers read like working or like broken LaTeX, and would not be rewarded "
    "even if the model boxed them: %s",
    "spreadsheet": "%d answers look like an error or a date that a spreadsheet wrote in their "
    "place, so their questions will seem very hard: %s",
    "total": "%d rows look like a table's totals, and are read as questions: %s",
    "comma": "%d answers are ambiguous, since this table may write decimals with a comma. Here 2,5 "
    "is read as a list, 1,080 as 1080 and 1.080 as 1.08. Write decimals with a point: %s",
}


class Doubts:
    """Sees each row of a source, and then warns once of each kind of doubt."""

    def __init__(self) -> None:
        self._origins = collections.defaultdict[str, list[str]](list)
        self._left_out: dict[str, str] = {}  # column → the first row in which it holds text

    def add(self, read: Read, row: Mapping[str, Any]) -> None:
        origin, answer = read.question.origin, read.question.answer
        if answer and (doubt := _doubt_about(answer, row)):
            self._origins[doubt].append(f"{origin} ({answer[:20]!r})")
        if isinstance(row, TableRow) and _SUM_LABEL.fullmatch(read.question.text):
            self._origins["total"].append(origin)
        used = {column_name(name.partition(".")[0]) for name in read.in_prompt}
        used |= {read.answer_column, *map(column_name, read.in_prompt)}
        for name, value in row.items():
            plain = column_name(str(name))
            if plain in used or plain in _ANSWER_NAMES or name in self._left_out:
                continue
            is_choice = re.fullmatch(r"[a-e]|(?:options?|choices?)(?:_?\w)?", plain) and value != ""
            is_text = not _ABOUT_THE_ROW.fullmatch(plain) and _holds_text(value, read.question.text)
            if is_choice or is_text:
                self._left_out[name] = origin

    def warn(self) -> None:
        for doubt, origins in self._origins.items():
            logger.warning(_MESSAGES[doubt], len(origins), some_of(origins))
        if self._left_out:
            logger.warning(
                "The prompt leaves out text in these columns: %s. If the questions need it, name "
                'the column in Data.prompt or with --prompt, as in "{%s} {question}".',
                some_of([f"{name!r} ({origin})" for name, origin in self._left_out.items()]),
                next(iter(self._left_out)),
            )


def _doubt_about(answer: str, row: Mapping[str, Any]) -> str | None:
    if answer.isascii() and answer.isdigit():
        return None
    if _FROM_A_SPREADSHEET.fullmatch(answer):
        return "spreadsheet"
    if isinstance(row, TableRow):
        is_ambiguous = _THOUSANDS.fullmatch(answer)
        if row.delimiter == ";" if is_ambiguous else _DECIMAL_COMMA.fullmatch(answer):
            return "comma"
    boxed = last_boxed(answer)
    words = re.findall(r"(?<!\S)[^\W\d_]{2,}+(?!\S)", answer if boxed is None else boxed)
    own = rf"\boxed{{{answer if boxed is None else boxed}}}"
    is_matched = len(words) <= MOST_WORDS_IN_AN_ANSWER and quick_grade(own, answer) == 1
    return None if is_matched else "unmatched"


def _holds_text(value: Any, question: str) -> bool:
    """Not a number alone, and not what the question says already."""
    if isinstance(value, list | Mapping):
        return bool(value)
    if not isinstance(value, str):
        return False
    return bool(re.search(r"[^\d\s.,eE+-]", value)) and value.strip() not in question
