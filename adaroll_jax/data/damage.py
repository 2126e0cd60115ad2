"""Text that a spreadsheet or a JSON parser may have changed on its way into a row."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.cells import leaves, present
from adaroll_jax.data.files.csv_rows import IF_MEANT, TableRow
from adaroll_jax.data.files.rows import column_name

# A spreadsheet's, or pandas' gap.
ERROR_VALUE = re.compile(r"(?i:#n/a|#[a-z/0_]{3,12}[!?]|err:\d+|<na>)|nan|NaN|NaT")
_SUM_LABEL = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum|average):?")

_MONTH = (
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
    r"|mrz|mär|mai|okt|dez|janv|févr|mars|avr|juin|juil|août|sept|déc|ene|abr|ago|dic)\.?"
)
_DATE_OR_TIME = re.compile(  # what 1/2, 3-4 or 3:4 becomes
    rf"(?i)\d\d?[-./ ] ?{_MONTH}(?:[-./ ]\d{{2,4}})?|{_MONTH}[-./ ]\d{{1,4}}|\d\d?月\d\d?日"
    r"|(?:\d\d?([-/.])\d\d?\1(?:\d\d){1,2}|\d{4}([-/])\d\d?\2\d\d?)(?:[ T]0?0:00(?::00)?)?"
    r"|\d\d?:0[1-9]|\d+:\d\d:00(?: [AP]M)?"
)
_SHORTENED = re.compile(r"-?\d(?:[.,]\d+)?(?:E[-+]|e\+)\d\d+|#{5,}")
_THOUSANDS = re.compile(r"[-+€£$ ]{0,3}[1-9]\d{0,2}[,.]\d{3}[^\d,]{0,20}")
_DECIMAL_COMMA = re.compile(r"(?i)[-+€£$ ]{0,3}\d[\d. ]*+,\d++(?:e[-+]?\d+)?[^\d,]{0,20}")

# LaTeX commands that start as an escape of JSON or Python does. Code has lines such as `mid = 0`.
_NEVER_MEANT = re.compile(r"[\a\b\f\v][a-zA-Z]{2,20}")
_LOST_COMMAND = re.compile(
    rf"(?=[\a-\r])(?:{_NEVER_MEANT.pattern}"
    r"|\t(?:imes|heta|anh?|au|frac|riangle|ilde|herefore|(?:ext[a-z]{0,8}|o)(?! ?[:=]))"
    r"|\r(?:ight[a-z]{0,8}|ho|angle|ceil|floor|vert|m)"
    r"|(?:\n(?:[gl]?eq|abla|otin|mid)|(?:\A|(?<=\$))\n[ue]|(?<=\w )\ne)(?! ?[=:(.,\[_])"
    r")(?![a-zA-Z])"
)
_AS_ESCAPES = {ord(x): f"\\{letter}" for x, letter in zip("\a\b\f\v\t\r\n", "abfvtrn", strict=True)}


def is_a_gap(row: Mapping[str, Any], question: str, gold: str) -> bool:
    """Whether a spreadsheet wrote an error here, or the row holds a table's totals."""
    has_error = any(ERROR_VALUE.fullmatch(x.strip()) for x in (question, gold))
    return has_error or is_total(row, question)


def is_total(row: Mapping[str, Any], question: str) -> bool:
    return isinstance(row, TableRow) and bool(_SUM_LABEL.fullmatch(question))


def check_spreadsheet(row: TableRow, origin: str, shown: Iterable[str], gold: str) -> None:
    """Refuses a table's cell that may not be what was typed into it.

    `shown` are the columns that the model sees. A gold within a longer text is as it was typed.
    """
    gold = gold.strip() if gold.strip() in map(str.strip, row.values()) else ""
    texts = [row[key].strip() for key in present(row, [list(map(column_name, shown))])]
    for text in (*texts, gold):
        if _DATE_OR_TIME.fullmatch(text):
            _refuse(origin, text, "a spreadsheet may have made of a fraction, a range or a ratio")
        if _SHORTENED.fullmatch(text):
            _refuse(origin, text, "a spreadsheet may have made of a number with more digits")
    if row.delimiter == ";" if _THOUSANDS.fullmatch(gold) else _DECIMAL_COMMA.fullmatch(gold):
        _refuse(origin, gold, "is ambiguous, since a spreadsheet may write decimals with a comma")


def check_backslashes(cells: Mapping[str, Any], origin: str, gold: str) -> None:
    """Refuses LaTeX whose single backslash was read as an escape.

    In a text that has kept other backslashes, a tab or a line break may be meant, or be a flaw of
    its data set, as in a question of MATH. That is let pass, unless it is in the gold.
    """
    for name, cell in cells.items():
        for text in (leaf for leaf in leaves(cell) if isinstance(leaf, str)):
            is_suspect = text.strip() == gold.strip() or "\\" not in text
            if found := (_LOST_COMMAND if is_suspect else _NEVER_MEANT).search(text):
                command = found[0].translate(_AS_ESCAPES)
                raise InputError(
                    f"{origin}: {name!r} seems to hold {command} with a single backslash, which "
                    "JSON and Python read as a control character. Double each backslash. "
                    + IF_MEANT
                )


def _refuse(origin: str, text: str, doubt: str) -> None:
    raise InputError(
        f"{origin} has {text!r:.40}, which {doubt}. Format that column as text, and correct the "
        f"cell. {IF_MEANT}"
    )
