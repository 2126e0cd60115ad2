"""Finds the question and the final answer in a row, however its data set names them."""

import contextlib
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.cells import as_listed_text, as_text, chat_of, check_is_row, find, present
from adaroll_jax.data.files.csv_rows import LARGEST_ROW
from adaroll_jax.data.files.rows import column_name, is_given
from adaroll_jax.data.question import Question
from adaroll_jax.data.settings import QUESTION, Data, filled, placeholders
from adaroll_jax.maths.finding import last_boxed
from adaroll_jax.model.chat import Turn
from adaroll_jax.model.settings import TEXT_VERSION

# The first group of which a row has a column is used. Two from one group are ambiguous.
QUESTION_NAMES = [
    ["question"],
    ["problem"],
    ["prompt", "messages", "conversations", "query", "instruction"],
    ["input"],
]
# Rows that were prepared for TRL often keep the raw question beside the prompt that was made of it.
PROMPT_NAMES = [["prompt"], *QUESTION_NAMES]
FINAL_ANSWER_NAMES = [
    ["answer"],
    ["final_answer", "expected_answer", "ground_truth", "reward_model"],
    ["target", "gold"],
]
# These may hold working before the answer.
_REPLY_NAMES = ["response", "output", "completion"]
SOLUTION_NAMES = [["solution"], [*_REPLY_NAMES, "label"]]
ANSWER_NAMES = FINAL_ANSWER_NAMES + SOLUTION_NAMES
_INNER_ANSWER_NAMES = [["ground_truth"], ["target"], ["answer"]]  # as in verl's reward_model
CHOICE_NAMES = ["choices", "options"]
MOST_WORDS_IN_A_BARE_ANSWER = 3


@dataclass(frozen=True)
class Columns:
    """How rows are read. A dot in a name goes into an object, and None means the usual names."""

    question: str | None = None
    answer: str | None = None
    prompt: str = QUESTION
    encoding: str | None = None
    text_version: int = TEXT_VERSION
    question_first: bool = False  # up to text version 2, for a user's reward
    answer_lists: str | None = None

    @classmethod
    def of(cls, data: Data, text_version: int = TEXT_VERSION) -> Self:
        names = (data.question_column, data.answer_column)
        earlier, lists = isinstance(data.reward, str), data.answer_lists
        lists = lists if text_version > 2 else "all"
        return cls(*names, data.prompt, data.encoding, text_version, earlier, lists)

    def strips(self, column: str, *, for_an_answer: bool) -> bool:
        """A prompt is given as it stands, since its last space may be meant."""
        return column_name(column) != "prompt" if self.text_version > 2 else for_an_answer

    @cached_property
    def named_in_prompt(self) -> list[str]:
        """Apart from {question}."""
        names = placeholders(self.prompt) if self.text_version > 1 else []
        return [name for name in names if name != "question"]

    def header_names(self) -> list[list[str]]:
        """What the header of a table must have one of, for the question and for the answer."""
        asked = self.question if QUESTION in self.prompt else self.named_in_prompt[0]
        return [
            [column_name(x) for x in dict.fromkeys([named, named.partition(".")[0]])]
            if named
            else [name for group in usual for name in group]
            for named, usual in ((asked, QUESTION_NAMES), (self.answer, ANSWER_NAMES))
        ]


class Read(NamedTuple):
    """A row's question, and where its parts came from."""

    question: Question
    cell: Any  # the question as the row holds it
    in_prompt: list[str]  # columns
    answer_column: str = ""


def read_question(
    row: Any, origin: str, number: int, columns: Columns, usual: list[list[str]] = QUESTION_NAMES
) -> Read:
    """For rewards that need a final answer. The text or the answer is empty if the row's is."""
    check_is_row(row, origin)
    # The gold must never reach the prompt. A Countdown `target` is both, if it is the question.
    barred = {
        *(x for group in ANSWER_NAMES for x in group),
        column_name(columns.answer or "answer"),
    }
    barred -= set() if QUESTION in columns.prompt else {"target"}
    usual = PROMPT_NAMES if columns.text_version > 2 else usual
    name, cell, used = _asked(row, origin, columns, usual, barred)
    turns, reply = chat_of(cell, name, origin, strip=columns.strips(name, for_an_answer=True))
    also: list[str] = []
    if reply is None or columns.answer or present(row, [*FINAL_ANSWER_NAMES, ["solution"]]):
        source, answer, *also = _answer(row, origin, columns)
    elif others := present(row, SOLUTION_NAMES):
        raise InputError(
            f"{origin} could have its answer in the last reply or in {others[0]!r}. Remove that "
            "column, or name it in Data.answer_column or with --answer-column."
        )
    else:
        source, answer, reply = name, _end_of_solution(reply) or _if_short(reply.strip()), None
    started = _started_reply(reply, name, answer) if columns.text_version > 1 else ""
    fields = _fields(row, origin, columns, barred)
    question = _question(turns, answer, started, fields, row, origin, number, columns)
    question = replace(question, other_answers=tuple(also))
    return Read(question, cell, [*used, *fields], column_name(source))


def read_prompt(row: Any, origin: str, number: int, columns: Columns) -> Read:
    """For rewards that need no final answer. Any answer is a bonus."""
    check_is_row(row, origin)
    name, cell, used = _asked(row, origin, columns, PROMPT_NAMES, {"answer"})
    turns, reply = chat_of(cell, name, origin, strip=columns.strips(name, for_an_answer=False))
    answer = ""
    with contextlib.nullcontext() if columns.answer else contextlib.suppress(InputError):
        answer = _answer(row, origin, columns)[1]
    started = _started_reply(reply, name, answer) if answer or column_name(name) == "prompt" else ""
    fields = _fields(row, origin, columns, {"answer"})
    answer = answer or (reply if reply and not started else "")
    return Read(_question(turns, answer, started, fields, row, origin, number, columns), cell, used)


def read_response(row: Any, origin: str, answer_lists: str | None = None) -> tuple[str, ...]:
    """The response of a row that is to be graded, and each final answer that is right."""
    keys = [present(row, [[x]]) if isinstance(row, Mapping) else [] for x in ("response", "answer")]
    if list(map(len, keys)) != [1, 1]:
        raise InputError(f"{origin} must have one 'response' field and one 'answer' field")
    response = as_text(row[keys[0][0]], "response", origin).strip()
    _, *answers = _answer(row, origin, Columns(answer="answer", answer_lists=answer_lists))
    _check_size(origin, response, *answers)
    return response, *answers


def _asked(
    row: Mapping[str, Any], origin: str, columns: Columns, usual: list[list[str]], barred: set[str]
) -> tuple[str, Any, list[str]]:
    """The question's column and value, and all the columns that went into it."""
    if QUESTION not in columns.prompt:
        fields = _fields(row, origin, columns, barred)
        return (
            "Data.prompt",
            filled(columns.prompt, fields) * any(map(str.strip, fields.values())),
            [],
        )
    name, cell = find(row, columns.question, usual, origin, "question")
    used = [name, (columns.question or name).partition(".")[0]]
    inputs = present(row, [["input"]])
    is_alpaca = column_name(name) == "instruction" and not columns.question and len(inputs) == 1
    if is_alpaca and "input" not in map(column_name, columns.named_in_prompt):
        parts = [as_text(row[key], key, origin).strip() for key in (name, *inputs)]
        return name, "\n\n".join(filter(None, parts)), [*used, *inputs]
    for key in present(row, [CHOICE_NAMES]) if columns.text_version > 2 else []:
        choices = _lettered(row[key], row)
        is_shown = column_name(key) in map(column_name, columns.named_in_prompt)
        if isinstance(cell, str) and choices is not row[key] and not is_shown:
            listed = as_listed_text(choices, key, origin)
            if not all(str(choice) in cell for choice in row[key]):
                return name, f"{cell.rstrip()}\n{listed}", [*used, key]
    return name, cell, used


def _fields(
    row: Mapping[str, Any], origin: str, columns: Columns, barred: set[str]
) -> dict[str, str]:
    """The text of each column that the prompt names. Beside {question}, other braces may stay."""
    fields = {}
    for name in columns.named_in_prompt:
        known = present(row, [[column_name(name)], [column_name(name.partition(".")[0])]])
        if column_name(name.partition(".")[0]) not in barred and (
            known or QUESTION not in columns.prompt
        ):
            value = find(row, name, [], origin, "prompt")[1]
            if columns.text_version > 2 and column_name(name) in CHOICE_NAMES:
                value = _lettered(value, row)
            fields[name] = as_listed_text(value, name, origin)
    return fields


def _lettered(choices: Any, row: Mapping[str, Any]) -> Any:
    """Where the answer is a choice's letter, the model must be shown the letters."""
    golds = [str(row[name]).strip() for name in present(row, ANSWER_NAMES)]
    if not isinstance(choices, list) or not choices or re.match(r"\(?A[.):]", str(choices[0])):
        return choices
    lettered = dict(zip(string.ascii_uppercase, choices, strict=False))
    return lettered if any(x in lettered and x not in choices for x in golds) else choices


def _question(
    turns: list[Turn],
    answer: str,
    started: str,
    fields: dict[str, str],
    row: Mapping[str, Any],
    origin: str,
    number: int,
    columns: Columns,
) -> Question:
    _check_size(origin, answer, started, *fields.values(), *(turn.content for turn in turns))
    if columns.text_version < 3:
        turns = [turn._replace(more=None) for turn in turns]
    details = {"level": _level(row), "number": number, "fields": tuple(fields.items())}
    return Question.of_chat(turns, answer, origin, started_reply=started, **details)


def _started_reply(reply: str | None, column: str, answer: str) -> str:
    """A prompt's last reply is a start. In a whole chat, one that may answer is a solution."""
    if not reply or not reply.strip():
        return ""
    if column_name(column) == "prompt":
        return reply
    if (
        reply.rstrip().endswith((":", ",", "=", "...", "…", "<think>"))
        and last_boxed(reply) is None
    ):
        return reply
    may_give_one = re.search(r"[\d$]|\\boxed|(?i:answer is)", reply)
    names_it = answer and re.search(rf"(?i)(?<!\w){re.escape(answer)}(?!\w)", reply)
    return "" if may_give_one or names_it else reply


def _check_size(origin: str, *texts: str) -> None:
    if (size := sum(map(len, texts))) > LARGEST_ROW:
        raise InputError(
            f"{origin} has {size:,} characters, and the limit is {LARGEST_ROW:,}: remove that row"
        )


def _final_answer(text: str) -> str:
    """GSM8K's answers hold their working, and then "#### 18"."""
    return text.rpartition("####")[2].strip()


def _answer(row: Mapping[str, Any], origin: str, columns: Columns) -> tuple[str, ...]:
    """Its column, and then each final answer that is right."""
    if not (named := columns.answer) and columns.text_version > 2:
        # An empty column gives way to a filled one, unless that may hold some model's reply.
        given = {k: x for k, x in row.items() if _is_filled(x) and k not in _REPLY_NAMES}
        row = given if present(given, ANSWER_NAMES) else row
    column, value = find(row, named, ANSWER_NAMES, origin, "answer")
    name = column
    while isinstance(value, Mapping):
        name, value = find(value, None, _INNER_ANSWER_NAMES, f"{origin}: {name!r}", "answer")
    entries = [
        as_text(x, name, origin).strip() for x in (value if type(value) is list else [value])
    ]
    if len(entries := list(filter(None, entries))) > 1 and columns.answer_lists != "all":
        if columns.answer_lists == "any":
            return column, *map(_final_answer, entries)
        raise InputError(
            f"{origin}: {name!r} lists {len(entries)} answers. Is any one of them right, or only "
            'all of them together? Set Data.answer_lists, or --answer-lists, to "any" or "all".'
        )
    text = ", ".join(entries)
    if not any(column_name(name) in group for group in SOLUTION_NAMES):
        return column, _final_answer(text)
    return column, _end_of_solution(text) or (text if named else _if_short(text))


def other_final_answers(row: Mapping[str, Any], read: Read) -> dict[str, str]:
    """What the row's other usual columns give as its final answer, apart from any in its prompt."""
    taken, found = {read.answer_column, *map(column_name, read.in_prompt)}, {}
    for name in (x for group in FINAL_ANSWER_NAMES for x in present(row, [group])):
        if column_name(name) not in taken:
            with contextlib.suppress(InputError):  # it is then no answer
                found[name] = _answer(row, "", Columns(answer=name))[1]
    return {name: answer for name, answer in found.items() if answer}


def _is_filled(value: Any) -> bool:
    return (
        bool(value.strip())
        if isinstance(value, str)
        else isinstance(value, np.ndarray) or is_given(value)
    )


def _end_of_solution(text: str) -> str:
    """The final answer that working marks, if it does. "####" can also open a heading."""
    marked = _if_short(_final_answer(text)) if "####" in text else ""
    _, tag, after = text.rpartition("<answer>")
    tagged = after.partition("</answer>")[0].strip() if tag and "</answer>" in after else ""
    return last_boxed(marked) or marked or last_boxed(text) or tagged


def _if_short(text: str) -> str:
    """Empty for what reads like working: the whole of it could never be matched."""
    return text if "\n" not in text and len(text.split()) <= MOST_WORDS_IN_A_BARE_ANSWER else ""


def _level(row: Mapping[str, Any]) -> int | None:
    """MATH's "Level 3", or MATH-500's 3."""
    level = re.fullmatch(r"(?:Level )?([0-9]{1,3})", str(row.get("level")))
    return int(level[1]) if level else None
