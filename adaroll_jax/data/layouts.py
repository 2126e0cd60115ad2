"""Finds the question and the final answer in a row, however its data set names them."""

import contextlib
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.cells import as_listed_text, as_text, chat_of, check_is_row, find, present
from adaroll_jax.data.files.csv_rows import LARGEST_ROW
from adaroll_jax.data.files.rows import column_name, is_blank
from adaroll_jax.data.question import Question
from adaroll_jax.data.settings import QUESTION, Data, filled, placeholders
from adaroll_jax.maths.finding import last_boxed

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
ANY_ANSWER_NAME = {name for group in ANSWER_NAMES for name in group}
_INNER_ANSWER_NAMES = [["ground_truth"], ["target"], ["answer"]]  # as in verl's reward_model
CHOICE_NAMES = ["choices", "options"]
MOST_WORDS_IN_A_BARE_ANSWER = 3


@dataclass(frozen=True)
class Columns:
    """How rows are read: by the settings, under the rules of a text version."""

    data: Data
    text_version: int
    for_a_reward: bool = False  # of the user's
    needs_answer: bool = True  # otherwise any answer is a bonus

    @property
    def question_names(self) -> list[list[str]]:
        """Up to text version 2, the rewards chose these."""
        is_named = not self.for_a_reward or isinstance(self.data.reward, str)
        was_first = self.text_version < 3 and self.needs_answer and is_named
        return QUESTION_NAMES if was_first else PROMPT_NAMES

    def strips(self, column: str) -> bool:
        """A prompt is given as it stands, since its last space may be meant."""
        return column_name(column) != "prompt" if self.text_version > 2 else self.needs_answer

    @cached_property
    def named_in_prompt(self) -> list[str]:
        """Apart from {question}."""
        names = placeholders(self.data.prompt) if self.text_version > 1 else []
        return [name for name in names if name != "question"]

    @cached_property
    def barred(self) -> set[str]:
        """The gold must never reach the prompt, unless it is the question, as Countdown's is."""
        if not self.needs_answer:
            return {"answer"}
        names = ANY_ANSWER_NAME | {column_name(self.data.answer_column or "answer")}
        return names if QUESTION in self.data.prompt else names - {"target"}

    def header_names(self) -> list[list[str]]:
        """What the header of a table must have one of, for the question and for the answer."""
        data = self.data
        asked = data.question_column if QUESTION in data.prompt else self.named_in_prompt[0]
        return [
            [column_name(x) for x in dict.fromkeys([named, named.partition(".")[0]])]
            if named
            else [name for group in usual for name in group]
            for named, usual in ((asked, QUESTION_NAMES), (data.answer_column, ANSWER_NAMES))
        ]


class Read(NamedTuple):
    """A row's question, and where its parts came from."""

    question: Question
    row: Mapping[str, Any]
    cell: Any  # the question as the row holds it
    in_prompt: list[str]  # columns
    answer_column: str


def read_question(row: Any, origin: str, number: int, columns: Columns) -> Read:
    """The text or the answer is empty if the row's is."""
    check_is_row(row, origin)
    fields = _fields(row, origin, columns)
    name, cell, used = _asked(row, origin, columns, fields)
    turns, reply = chat_of(cell, name, origin, strip=columns.strips(name))
    answer_of = _needed_answer if columns.needs_answer else _optional_answer
    started, source, answer, *others = answer_of(row, origin, columns, name, reply)
    _check_size(origin, answer, started, *fields.values(), *(turn.content for turn in turns))
    if columns.text_version < 3:
        turns = [turn._replace(more=None) for turn in turns]
    details = {"level": _level(row), "number": number, "fields": tuple(fields.items())}
    of_replies = {"started_reply": started, "other_answers": tuple(others)}
    question = Question.of_chat(turns, answer, origin, **details, **of_replies)
    return Read(question, row, cell, [*used, *fields], column_name(source))


def read_response(row: Any, origin: str, answer_lists: str | None = None) -> tuple[str, ...]:
    """The response of a row that is to be graded, and each final answer that is right."""
    keys = [present(row, [[x]]) if isinstance(row, Mapping) else [] for x in ("response", "answer")]
    if list(map(len, keys)) != [1, 1]:
        raise InputError(f"{origin} must have one 'response' field and one 'answer' field")
    response = as_text(row[keys[0][0]], "response", origin).strip()
    _, *answers = _answer(row, origin, "answer", answer_lists)
    _check_size(origin, response, *answers)
    return response, *answers


def _asked(
    row: Mapping[str, Any], origin: str, columns: Columns, fields: dict[str, str]
) -> tuple[str, Any, list[str]]:
    """The question's column and value, and all the columns that went into it."""
    prompt, named = columns.data.prompt, columns.data.question_column
    if QUESTION not in prompt:
        return "Data.prompt", filled(prompt, fields) * any(map(str.strip, fields.values())), []
    name, cell = find(row, named, columns.question_names, origin, "question")
    used, inputs = [name, (named or name).partition(".")[0]], present(row, [["input"]])
    is_alpaca = column_name(name) == "instruction" and not named and len(inputs) == 1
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


def _fields(row: Mapping[str, Any], origin: str, columns: Columns) -> dict[str, str]:
    """The text of each column that the prompt names. Beside {question}, other braces may stay."""
    fields = {}
    for name in columns.named_in_prompt:
        outer = column_name(name.partition(".")[0])
        known = present(row, [[column_name(name)], [outer]])
        if outer not in columns.barred and (known or QUESTION not in columns.data.prompt):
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


def _needed_answer(
    row: Mapping[str, Any], origin: str, columns: Columns, chat: str, reply: str | None
) -> tuple[str, ...]:
    """What the `chat` column's last `reply` starts, the answer's column, and each right answer."""
    has_own = columns.data.answer_column or present(row, [*FINAL_ANSWER_NAMES, ["solution"]])
    if reply is None or has_own:
        found = _own_answer(row, origin, columns)
        return _started_reply(reply, chat, found[1]) if columns.text_version > 1 else "", *found
    if others := present(row, SOLUTION_NAMES):
        raise InputError(
            f"{origin} could have its answer in the last reply or in {others[0]!r}. Remove that "
            "column, or name it in Data.answer_column or with --answer-column."
        )
    return "", chat, _end_of_solution(reply) or _if_short(reply.strip())


def _optional_answer(
    row: Mapping[str, Any], origin: str, columns: Columns, chat: str, reply: str | None
) -> tuple[str, ...]:
    answer = ""
    with (
        contextlib.nullcontext() if columns.data.answer_column else contextlib.suppress(InputError)
    ):
        answer = _own_answer(row, origin, columns)[1]
    started = _started_reply(reply, chat, answer) if answer or column_name(chat) == "prompt" else ""
    return started, "", answer or (reply if reply and not started else "")


def _started_reply(reply: str | None, column: str, answer: str) -> str:
    """A prompt's last reply is a start. In a whole chat, one that may answer is a solution."""
    if not reply or not reply.strip():
        return ""
    breaks_off = reply.rstrip().endswith((":", ",", "=", "...", "…", "<think>"))
    if column_name(column) == "prompt" or (breaks_off and last_boxed(reply) is None):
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


def _own_answer(row: Mapping[str, Any], origin: str, columns: Columns) -> tuple[str, ...]:
    if not (named := columns.data.answer_column) and columns.text_version > 2:
        # An empty column gives way to a filled one, unless that may hold some model's reply.
        given = {k: x for k, x in row.items() if not is_blank(x) and k not in _REPLY_NAMES}
        row = given if present(given, ANSWER_NAMES) else row
    lists = columns.data.answer_lists if columns.text_version > 2 else "all"
    return _answer(row, origin, named, lists)


def _answer(row: Any, origin: str, named: str | None, lists: str | None) -> tuple[str, ...]:
    """Its column, and then each final answer that is right."""
    column, value = find(row, named, ANSWER_NAMES, origin, "answer")
    name = column
    while isinstance(value, Mapping):
        name, value = find(value, None, _INNER_ANSWER_NAMES, f"{origin}: {name!r}", "answer")
    listed = value if type(value) is list else [value]
    entries = [text for x in listed if (text := as_text(x, name, origin).strip())]
    if len(entries) > 1 and lists != "all":
        if lists == "any":
            return column, *map(_final_answer, entries)
        raise InputError(
            f"{origin}: {name!r} lists {len(entries)} answers. Is any one of them right, or only "
            'all of them together? Set Data.answer_lists, or --answer-lists, to "any" or "all".'
        )
    text = ", ".join(entries)
    if not any(column_name(name) in group for group in SOLUTION_NAMES):
        return column, _final_answer(text)
    return column, _end_of_solution(text) or (text if named else _if_short(text))


def other_final_answers(read: Read) -> dict[str, str]:
    """What the row's other usual columns give as its final answer, apart from any in its prompt."""
    taken, found = {read.answer_column, *map(column_name, read.in_prompt)}, {}
    for name in (x for group in FINAL_ANSWER_NAMES for x in present(read.row, [group])):
        if column_name(name) not in taken:
            with contextlib.suppress(InputError):  # it is then no answer
                found[name] = _answer(read.row, "", name, None)[1]
    return {name: answer for name, answer in found.items() if answer}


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
