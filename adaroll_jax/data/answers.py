"""Finds the final answer in a row, however its data set names it."""

import contextlib
import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.cells import as_text, find, present
from adaroll_jax.data.files.rows import column_name, is_blank
from adaroll_jax.data.layouts import ANSWER_NAMES, FINAL_ANSWER_NAMES, REPLY_NAMES, SOLUTION_NAMES
from adaroll_jax.maths.finding import last_boxed

MOST_WORDS_IN_A_BARE_ANSWER = 3
_INNER_ANSWER_NAMES = [["ground_truth"], ["target"], ["answer"]]  # as in verl's reward_model


class Gold(NamedTuple):
    """A row's final answer, which is empty if it has none."""

    answer: str = ""
    column: str = ""
    others: tuple[str, ...] = ()  # any of which is right too


def gold_of(row: Any, origin: str, named: str | None, lists: str | None) -> Gold:
    """From the column that is `named`, or else from a usual one. `lists` is `Data.answer_lists`."""
    column, value = find(row, named, ANSWER_NAMES, origin, "answer")
    name = column
    while isinstance(value, Mapping):
        name, value = find(value, None, _INNER_ANSWER_NAMES, f"{origin}: {name!r}", "answer")
    listed = value if type(value) is list else [value]
    entries = [text for x in listed if (text := as_text(x, name, origin).strip())]
    if len(entries) > 1 and lists != "all":
        if lists == "any":
            first, *others = map(_final_answer, entries)
            return Gold(first, column, tuple(others))
        raise InputError(
            f"{origin}: {name!r} lists {len(entries)} answers. Is any one of them right, or only "
            'all of them together? Set Data.answer_lists, or --answer-lists, to "any" or "all".'
        )
    text = ", ".join(entries)
    if not any(column_name(name) in group for group in SOLUTION_NAMES):
        return Gold(_final_answer(text), column)
    return Gold(_end_of_solution(text) or (text if named else _if_short(text)), column)


def without_empty_answers(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """An empty column gives way to a filled one, unless that may hold some model's reply."""
    given = {key: x for key, x in row.items() if not is_blank(x) and key not in REPLY_NAMES}
    return given if present(given, ANSWER_NAMES) else row


def answer_in(reply: str) -> str:
    return _end_of_solution(reply) or _if_short(reply.strip())


def other_final_answers(row: Mapping[str, Any], taken: Container[str]) -> dict[str, str]:
    """What the row's usual columns give as its final answer, apart from those that are `taken`."""
    found = {}
    for name in (x for group in FINAL_ANSWER_NAMES for x in present(row, [group])):
        if column_name(name) not in taken:
            with contextlib.suppress(InputError):  # it is then no answer
                found[name] = gold_of(row, "", name, None).answer
    return {name: answer for name, answer in found.items() if answer}


def breaks_off(reply: str) -> bool:
    ending = (":", ",", "=", "...", "…", "<think>")
    return reply.rstrip().endswith(ending) and last_boxed(reply) is None


def may_give_away(reply: str, answer: str) -> bool:
    names_it = answer and re.search(rf"(?i)(?<!\w){re.escape(answer)}(?!\w)", reply)
    return bool(names_it or re.search(r"[\d$]|\\boxed|(?i:answer is)", reply))


def _final_answer(text: str) -> str:
    """GSM8K's answers hold their working, and then "#### 18"."""
    return text.rpartition("####")[2].strip()


def _end_of_solution(text: str) -> str:
    """The final answer that working marks, if it does. "####" can also open a heading."""
    marked = _if_short(_final_answer(text)) if "####" in text else ""
    _, tag, after = text.rpartition("<answer>")
    tagged = after.partition("</answer>")[0].strip() if tag and "</answer>" in after else ""
    return last_boxed(marked) or marked or last_boxed(text) or tagged


def _if_short(text: str) -> str:
    """Empty for what reads like working: the whole of it could never be matched."""
    return text if "\n" not in text and len(text.split()) <= MOST_WORDS_IN_A_BARE_ANSWER else ""
