"""Rows that can be read, and may not mean what the maths grader takes them to."""

import collections
import dataclasses
import logging
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from adaroll_jax.base.errors import InputError, some_of, warn_of
from adaroll_jax.data.cells import present
from adaroll_jax.data.files.csv_rows import TableRow
from adaroll_jax.data.files.json_rows import with_numbers
from adaroll_jax.data.files.rows import column_name
from adaroll_jax.data.layouts import (
    ANY_ANSWER_NAME,
    CHOICE_NAMES,
    Columns,
    Read,
    other_final_answers,
)
from adaroll_jax.maths.finding import last_boxed
from adaroll_jax.maths.verdict import quick_grade

logger = logging.getLogger(__name__)

MOST_WORDS_IN_AN_ANSWER = 6
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
# A spreadsheet's, or pandas' gap.
_ERROR_VALUE = re.compile(r"(?i:#n/a|#[a-z/0_]{3,12}[!?]|err:\d+|<na>)|nan|NaN|NaT")
_FROM_A_SPREADSHEET = re.compile(
    rf"(?i){_ERROR_VALUE.pattern}"
    rf"|\d\d?[-. ] ?{_MONTH}(?:[-. ]\d{{2,4}})?|{_MONTH}[-. ]\d{{1,4}}"  # 1/2, taken for a date
    r"|\d\d?([/.])\d\d?\1(?:\d\d){1,2}|\d{4}-\d\d-\d\d(?:[ T]00:00:00)?"
)
_DECIMAL_COMMA = re.compile(r"(?i)[-+€£$ ]{0,3}\d[\d. ]*+,\d++(?:e[-+]?\d+)?[^\d,]{0,20}")
_SUM_LABEL = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum|average):?")
_THOUSANDS = re.compile(r"[-+€£$ ]{0,3}[1-9]\d{0,2}[,.]\d{3}[^\d,]{0,20}")
# Columns that say something about a question, and are no part of it.
_ABOUT_THE_ROW = re.compile(
    r"(?:.*_)?(?:u?u?id|idx|index|source|type|level|difficulty|subject|topic|category|subfield"
    r"|domain|split|url|ability|language|year|meta|metadata|solutions?|rationale"
    r"|explanation|generations?|cot)|extra_info"
)
_MESSAGES = {
    "unmatched": "%d answers read like working or like broken LaTeX, and would not be rewarded "
    "even if the model boxed them",
    "spreadsheet": "%d answers look like an error or a date that a spreadsheet wrote in their "
    "place. An error counts as no answer, but check the dates",
    "total": "%d rows look like a table's totals, and count as having no answer",
    "comma": "%d answers are ambiguous, since this table may write decimals with a comma. Here 2,5 "
    "is read as a list, 1,080 as 1080 and 1.080 as 1.08. Write decimals with a point",
}


def with_doubts_named(reads: Iterable[Read], columns: Columns) -> Iterator[Read]:
    """Refuses an ambiguous row, and at the end warns once of each kind of doubt."""
    doubts = collections.defaultdict[str, list[str]](list)
    left_out: dict[str, str] = {}  # column → the first row in which it holds text
    for read in reads:
        origin, answer = read.question.origin, read.question.answer
        if answer and columns.text_version > 2:
            _refuse_ambiguity(read, is_named=bool(columns.data.answer_column))
        if answer and (doubt := _doubt_about(answer, read.row)):
            doubts[doubt].append(f"{origin} ({answer[:20]!r})")
        if is_total := isinstance(read.row, TableRow) and _SUM_LABEL.fullmatch(read.question.text):
            doubts["total"].append(origin)
        left_out |= dict.fromkeys(_text_left_out(read, left_out), origin)
        if columns.text_version > 2 and (is_total or _ERROR_VALUE.fullmatch(answer)):
            # No response could be right, so the row would only draw the budget.
            read = read._replace(question=dataclasses.replace(read.question, answer=""))
        yield read
    for doubt, origins in doubts.items():
        warn_of(origins, _MESSAGES[doubt])
    if left_out:
        logger.warning(
            "The prompt leaves out text in these columns: %s. If the questions need it, name "
            'the column in Data.prompt or with --prompt, as in "{%s} {question}".',
            some_of([f"{name!r} ({origin})" for name, origin in left_out.items()]),
            some_of(list(left_out)[:1]),
        )


def _refuse_ambiguity(read: Read, *, is_named: bool) -> None:
    """`is_named` says that the user chose the answer's column."""
    origin, answer, row = read.question.origin, read.question.answer, read.row
    for name in present(row, [CHOICE_NAMES]):
        cells = [row[x] for x in present(row, [[read.answer_column]])]
        if _may_be_an_index(answer, row[name], cells):
            raise InputError(
                f"{origin}: the answer {answer} looks like an index into {name!r}, which may count "
                "from 0 or from 1. Store the right choice's letter or its text as the answer."
            )
    for name, other in ({} if is_named else other_final_answers(read)).items():
        if other != answer and quick_grade(rf"\boxed{{{other}}}", answer) == 0:
            raise InputError(
                f"{origin} is ambiguous: {read.answer_column!r} gives {answer!r:.40}, and {name!r} "
                f"gives {other!r:.40}. Name one in Data.answer_column, or with --answer-column."
            )


def _text_left_out(read: Read, known: Container[str]) -> Iterator[str]:
    """The columns, other than those `known`, that may hold a part of the question."""
    used = {column_name(name.partition(".")[0]) for name in read.in_prompt}
    used |= {read.answer_column, *map(column_name, read.in_prompt), *ANY_ANSWER_NAME}
    for name, value in read.row.items():
        if (plain := column_name(str(name))) not in used and name not in known:
            is_choice = re.fullmatch(r"[a-e]|(?:options?|choices?)(?:_?\w)?", plain) and value != ""
            is_text = not _ABOUT_THE_ROW.fullmatch(plain) and _holds_text(value, read.question.text)
            if is_choice or is_text:
                yield name


def _may_be_an_index(answer: str, choices: Any, cells: list[Any]) -> bool:
    """A number that is stored as text, and is one of the choices, means that choice."""
    if not (isinstance(choices, list) and re.fullmatch("[0-9]{1,2}", answer)):
        return False
    is_text = all(isinstance(with_numbers(cell), str) for cell in cells)
    return int(answer) <= len(choices) and not (is_text and answer in map(str, choices))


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
    if not isinstance(value, str):
        return isinstance(value, list | Mapping) and bool(value)
    return bool(re.search(r"[^\d\s.,eE+-]", value)) and value.strip() not in question
