"""The choices of a multiple-choice question, however its data set stores them."""

import re
import string
from collections.abc import Mapping
from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.cells import as_listed_text, as_text, is_empty, is_list, leaves, present
from adaroll_jax.data.files.rows import column_name
from adaroll_jax.data.layouts import CHOICE_NAMES

CHOICE_COLUMN = re.compile(r"(?P<word>option|opt|op|choice|answer)?_?\(?(?P<label>[a-j]|\d)[.)]?")
# A cell that is a letter or a few, or that gives one as its answer.
_LETTERS = re.compile(
    r"(?:\A|(?i:answer is|answer:|####|\\boxed\{))[ (*]*([a-j]|[A-J](?:[, ]*[A-J]){0,3})[.)}*$]*\Z"
    r"|\A\(?([A-J])[.):] "
)

Choices = dict[str, Any] | list[Any]  # by label, or with none


def find_choices(row: Mapping[str, Any], origin: str) -> tuple[Choices, list[str]]:
    """A row's choices, and the columns that hold them."""
    for key in present(row, [CHOICE_NAMES]):
        if not is_empty(row[key]) and (choices := labelled(row[key], row, origin)):
            return choices, [key]
    if not (keys := choice_columns(row)):
        return [], []
    choices = {label: row[key] for label, key in keys.items() if not is_empty(row[key])}
    letters = {
        x.upper() for x in _letters_in({k: x for k, x in row.items() if k not in keys.values()})
    }
    # The operands of a sum are often `a` and `b`, and `answer_2` may be a second right answer.
    is_named = any(column_name(key).startswith(("op", "choice")) for key in keys.values())
    if not (is_named or letters & keys.keys() or {"A", "B", "C"} <= set(keys.values())):
        return [], []
    needs_letters = letters and all(map(str.isdigit, keys))
    return _lettered(list(choices.values())) if needs_letters else choices, list(keys.values())


def choice_columns(row: Mapping[str, Any]) -> dict[str, str]:
    """By their labels, the columns whose names could be those of choices."""
    found = ((key, CHOICE_COLUMN.fullmatch(column_name(str(key)))) for key in row)
    keys = {
        x["label"].upper(): key for key, x in found if x and (x["word"] or x["label"].isalpha())
    }
    return dict(sorted(keys.items())) if len(keys) > 1 and keys.keys() & {"A", "0", "1"} else {}


def labelled(value: Any, row: Mapping[str, Any], origin: str) -> Choices:
    """Where the answer is a choice's letter, the model must be shown the letters."""
    if isinstance(value, Mapping) and all(is_list(value.get(x)) for x in ("label", "text")):
        if len(value["label"]) != len(value["text"]):
            raise InputError(f"{origin} has more labels than choices, or fewer")
        return dict(zip(map(str, value["label"]), value["text"], strict=True))  # as ARC has them
    if isinstance(value, Mapping):
        are_choices = all(re.fullmatch(r"\w", str(key)) for key in value)
        return {str(key): x for key, x in value.items() if are_choices and not is_empty(x)}
    if not is_list(value):
        if as_text(value, "choices", origin).lstrip().startswith(("[", "{")):
            raise InputError(
                f"{origin} has its choices written out as text, as saving to CSV leaves them. "
                "Use the JSON Lines or Parquet file, or give each choice a column from A on."
            )
        return [value]
    if all(isinstance(x, Mapping) and {"label", "text"} <= x.keys() for x in value):
        return {str(x["label"]): x["text"] for x in value}
    choices, lettered = list(value), _lettered(list(value))
    if all(re.match(rf"(?i)\(?{letter} ?[.):]", str(x)) for letter, x in lettered.items()):
        return choices
    letters = _letters_in({key: x for key, x in row.items() if x is not value})
    is_needed = any(x.upper() in lettered and x not in choices for x in letters)
    return lettered if is_needed else choices


def as_shown(choices: Choices, question: str, origin: str) -> str:
    """The lines to put after the question. There are none if it lists the choices itself."""
    pairs = choices.items() if isinstance(choices, dict) else [("", x) for x in choices]
    for label, choice in pairs:
        text = re.escape(as_listed_text(choice, "choices", origin).strip())
        start = rf"(?<!\w){re.escape(label)}\W{{1,6}}" if label else r"(?<!\w)"
        if not re.search(rf"{start}{text}(?!\w)", question):
            return as_listed_text(choices, "choices", origin)
    return ""


def _lettered(choices: list[Any]) -> dict[str, Any]:
    return dict(zip(string.ascii_uppercase, choices, strict=False))


def _letters_in(row: Mapping[str, Any]) -> list[str]:
    """Any that may be the gold. A user's reward may take that from any column."""
    texts = (leaf.strip() for leaf in leaves(row) if isinstance(leaf, str))
    found = filter(None, map(_LETTERS.search, texts))
    return [letter for x in found for letter in x[1] or x[2] if letter.isalpha()]
