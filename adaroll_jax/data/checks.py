"""Refuses rows that can be read, but may not mean what they would be taken to."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from adaroll_jax.base.errors import InputError, some_of, warn_of
from adaroll_jax.data import layouts
from adaroll_jax.data.answers import Gold, other_final_answers
from adaroll_jax.data.cells import is_empty, is_list, leaves, present
from adaroll_jax.data.chats import Chat, ChatReader, squashed
from adaroll_jax.data.choices import CHOICE_COLUMN
from adaroll_jax.data.files.csv_rows import IF_MEANT
from adaroll_jax.data.files.json_rows import with_numbers
from adaroll_jax.data.files.rows import column_name, is_blank
from adaroll_jax.maths.finding import last_boxed
from adaroll_jax.maths.verdict import quick_grade

MOST_WORDS_IN_AN_ANSWER = 6
MOST_WORDS_IN_A_LABEL = 2
# However little these hold, it belongs to the question, or it says how good the reply is.
_PARTS = re.compile(
    "|".join([*layouts.CONTEXT_NAMES, *layouts.CHOICE_NAMES, "input", "instruction"])
    + r"|hints?|table|images?|videos?|audios?"
)
_VERDICTS = re.compile(r"reward|score|rating|(?:is_)?(?:rejected|accepted|chosen|masked)|mask")
_NAME_ONE = "Name the right column in Data.answer_column, or with --answer-column."


class Read(NamedTuple):
    """A row, and what was made of it."""

    cells: Mapping[str, Any]
    chat: Chat
    gold: Gold

    def used(self) -> set[str]:
        names = (*self.chat.used, self.gold.column)
        return {column_name(x) for name in names for x in (name, name.partition(".")[0])}


def check_prompt_is_filled(chats: Sequence[Chat], reader: ChatReader) -> None:
    """Braces may be LaTeX, as {x} is, or show the form of a reply, as {your answer} does."""
    for name in reader.named_in_prompt:
        lacking = [chat.origin for chat in chats if name not in chat.fields]
        may_be_text = len(name) == 1 or re.search("(?i) |answer", name)
        if lacking and not (may_be_text and len(lacking) == len(chats)):
            raise InputError(
                f"Data.prompt names {{{name}}}, but there is no such column in {some_of(lacking)}. "
                "If it is meant as text, add that name to Data.ignore_columns."
            )


def check_all_columns_are_read(reads: Iterable[Read], *, for_fine_tuning: bool) -> None:
    """Refuses a column that was not read, and could change what is asked or learnt.

    That is one which holds prose or a list. One that holds a label or a number is refused only if
    it tells apart two rows that have one prompt and different answers.
    """
    first_with: dict[tuple[str, ...], Read] = {}
    for read in reads:
        if not (unread := list(_unread(read, for_fine_tuning))):
            continue
        texts = (*(turn.content for turn in read.chat.turns), *read.chat.fields.values())
        said = squashed(" ".join(texts))
        twin = first_with.setdefault(texts, read)
        for key in unread:
            value, name = read.cells[key], column_name(str(key))
            tells_apart = twin.gold != read.gold and str(twin.cells.get(key)) != str(value)
            is_a_verdict = for_fine_tuning and _VERDICTS.fullmatch(name)
            may_matter = tells_apart or _has_substance(name, value)
            if is_a_verdict or (may_matter and _is_new(name, value, said, read.chat)):
                raise InputError(
                    f"{read.chat.origin} has the column {key!r}, which nothing reads. If the model "
                    f'is to see it, name it in Data.prompt or --prompt, as in "{{{key!s:.40}}} '
                    '{question}". If not, add it to Data.ignore_columns, or pass --ignore-column.'
                )


def _unread(read: Read, for_fine_tuning: bool) -> Iterator[str]:
    used = read.used()
    for key, value in read.cells.items():
        if (name := column_name(str(key))) in used or is_empty(value):
            continue
        is_gold = name in layouts.ANY_ANSWER_NAME
        if for_fine_tuning:
            is_aside = is_gold and name not in layouts.REPLY_NAMES
        else:
            is_aside = is_gold or bool(layouts.WORKING.fullmatch(name))
        if not (is_aside or layouts.ABOUT_THE_ROW.fullmatch(name)):
            yield key


def _has_substance(name: str, value: Any) -> bool:
    choice = CHOICE_COLUMN.fullmatch(name)
    if _PARTS.fullmatch(name) or (choice and choice["word"]):
        return True
    if isinstance(value, str):
        return len(value.split()) > MOST_WORDS_IN_A_LABEL or len(value) > 80
    return is_list(value) or isinstance(value, Mapping)


def _is_new(name: str, value: Any, said: str, chat: Chat) -> bool:
    """Whether the chat does not say it already, as a prompt repeats the question it was made of."""
    texts = [squashed(str(x)) for x in leaves(value) if not (is_blank(x) or isinstance(x, bool))]
    if name in layouts.DEMONSTRATION_NAMES[0]:  # the same question, with some model's reply
        return not any(squashed(turn.content) in text for turn in chat.turns for text in texts)
    roles = ("system", "user", "assistant")
    return any(text not in said and text not in roles for text in texts)


def check_golds(reads: Sequence[Read], *, is_named: bool, as_written: bool) -> None:
    """For the maths grader. `is_named` says that the user chose the answer's column."""
    broken = []
    for read in (x for x in reads if x.gold.answer):
        origin, answer = read.chat.origin, read.gold.answer
        _check_is_no_index(read)
        if not is_named:
            _check_columns_agree(read)
        if as_written or (answer.isascii() and answer.isdigit()):
            continue
        own = answer if (boxed := last_boxed(answer)) is None else boxed
        if len(re.findall(r"(?<!\S)[^\W\d_]{2,}+(?!\S)", own)) > MOST_WORDS_IN_AN_ANSWER:
            raise InputError(
                f"{origin} has the answer {answer!r:.40}, which reads like working, so no reply "
                f"would match it. Mark its final answer with #### or \\boxed{{}}. {IF_MEANT}"
            )
        if quick_grade(rf"\boxed{{{own}}}", answer) != 1:
            broken.append(f"{origin} ({answer[:20]!r})")
    # MATH itself has three, and its published figures count them.
    warn_of(broken, "%d answers are broken LaTeX, and would not be rewarded even in a box")
    _check_one_kind_of_column(reads)


def _check_is_no_index(read: Read) -> None:
    """A number that is stored as text, and is one of the choices, means that choice."""
    answer = read.gold.answer
    for key in present(read.cells, [layouts.CHOICE_NAMES]):
        if not (is_list(choices := read.cells[key]) and re.fullmatch("[0-9]{1,2}", answer)):
            continue
        is_text = isinstance(with_numbers(read.cells.get(read.gold.column, "")), str)
        if int(answer) <= len(choices) and not (is_text and answer in map(str, choices)):
            raise InputError(
                f"{read.chat.origin}: the answer {answer} looks like an index into {key!r}, which "
                "may count from 0 or from 1. Store the right choice's letter or its text as the "
                "answer."
            )


def _check_columns_agree(read: Read) -> None:
    answer = read.gold.answer
    for name, other in other_final_answers(read.cells, read.used()).items():
        if other != answer and quick_grade(rf"\boxed{{{other}}}", answer) == 0:
            raise InputError(
                f"{read.chat.origin} is ambiguous: {read.gold.column!r} gives {answer!r:.40}, and "
                f"{name!r} gives {other!r:.40}. {_NAME_ONE}"
            )


def _check_one_kind_of_column(reads: Sequence[Read]) -> None:
    """A `label` that is a category beside one row's answer is not another row's answer."""
    doubtful = {
        x.gold.column: x.chat.origin
        for x in reversed(reads)
        if x.gold.answer and column_name(x.gold.column) in layouts.SOLUTION_NAMES[-1]
    }
    for column, origin in doubtful.items():
        for read in reads:
            value = read.cells.get(column)
            if read.gold.column != column and not is_empty(value) and value != read.gold.answer:
                raise InputError(
                    f"{origin} would take its answer from {column!r}, but that is not the answer "
                    f"in {read.chat.origin}. {_NAME_ONE}"
                )
