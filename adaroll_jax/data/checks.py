"""Refuses rows that can be read, but may not mean what they would be taken to."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from adaroll_jax.base.errors import InputError, some_of, warn_of
from adaroll_jax.data import layouts
from adaroll_jax.data.answers import Gold, answer_in, other_final_answers
from adaroll_jax.data.cells import check_is_not_written_out, is_empty, is_list, leaves, present
from adaroll_jax.data.chats import Chat, ChatReader, squashed
from adaroll_jax.data.choices import choice_columns, find_choices
from adaroll_jax.data.files.csv_rows import IF_MEANT
from adaroll_jax.data.files.json_rows import with_numbers
from adaroll_jax.data.files.rows import column_name, is_blank
from adaroll_jax.data.settings import RowSettings
from adaroll_jax.maths.finding import last_boxed
from adaroll_jax.maths.verdict import quick_grade

MOST_WORDS_IN_AN_ANSWER = 6
MOST_WORDS_IN_A_LABEL = 2
# However little these hold, it belongs to the question, or it says how good the reply is.
_PARTS = re.compile(
    "|".join([*layouts.CONTEXT_NAMES, *layouts.CHOICE_NAMES, "input", "instruction"])
    + r"|paragraph|article|story|body|hints?|table|images?|videos?|audios?"
)
_VERDICTS = re.compile(rf"{layouts.SCORE.pattern}|(?:is_)?(?:rejected|accepted|chosen|masked)|mask")
_SWITCHES = ("parallel_tool_calls", "skip_prompt_formatting", "synthetic")  # which judge nothing
_IDENTIFIER = re.compile(r"(?:.*_)?(?:u?u?id|idx|index|key|hash)")
_ROLES = ("system", "user", "assistant", "human", "gpt")
# Prompts that are each asked this often are instructions, whose subject is in another column.
ROWS_FOR_EACH_INSTRUCTION = 20
_MAY_LIST_CHOICES = re.compile(r"(?:.*_)?(?:answers|alternatives|candidates|[a-j])|answer_?\d")
_NAME_ONE = "Name the right column in Data.answer_column, or with --answer-column."


class Read(NamedTuple):
    """A row, and what was made of it."""

    cells: Mapping[str, Any]
    chat: Chat
    gold: Gold

    def asked(self) -> tuple[str, ...]:
        """The text up to the user's last turn."""
        turns = self.chat.turns[: (self.chat.last_question() or 0) + 1]
        return (*(turn.content for turn in turns), *self.chat.fields.values())

    def used(self) -> set[str]:
        names = (*self.chat.used, self.gold.column)
        return {column_name(x) for name in names for x in (name, name.partition(".")[0])}


def check_prompt_is_filled(reads: Sequence[Read], reader: ChatReader) -> None:
    """Braces may be LaTeX, as {x} is, or show the form of a reply, as {your answer} does."""
    for name in reader.named_in_prompt:
        lacking = [read.chat.origin for read in reads if name not in read.chat.fields]
        may_be_text = len(name) == 1 or re.search("(?i) |answer", name)
        if lacking and not (may_be_text and len(lacking) == len(reads)):
            raise InputError(
                f"Data.prompt names {{{name}}}, but there is no such column in {some_of(lacking)}. "
                "If it is meant as text, add that name to Data.ignore_columns."
            )


def check_all_columns_are_read(reads: Sequence[Read], reader: ChatReader) -> None:
    """Refuses a column that was not read, and could change what is asked or learnt.

    That is one which holds prose or a list. One that holds a label or a number is refused only if
    it tells apart two rows that have one prompt and different answers. Without the maths grader, a
    reward's rows may have any column but those whose names show them to be a part of the question.
    """
    only_parts = reader.for_a_reward and not reader.for_the_grader
    first_with = {read.asked(): read for read in reversed(reads)}
    only_instruct = len(first_with) <= max(len(reads) // ROWS_FOR_EACH_INSTRUCTION, 1)
    for read in reads:
        used, chat = read.used(), read.chat
        unread = {k: x for k, x in read.cells.items() if column_name(str(k)) not in used}
        if not (unread := {key: x for key, x in unread.items() if not is_empty(x)}):
            continue
        twin, choices = first_with[read.asked()], _possible_choices(read)
        for key, value in unread.items():
            name = column_name(str(key))
            if key in choices:
                may_matter = True
            elif reader.is_read_by_a_reward(key) or (only_parts and not _PARTS.fullmatch(name)):
                continue
            elif reader.for_fine_tuning and _is_a_verdict(name, value):
                _refuse_column(key, chat.origin)
            else:
                is_aside = _is_aside(name, reader)
                tells_apart = twin.gold != read.gold and str(twin.cells.get(key)) != str(value)
                # A question may be repeated with another reply, or from another source.
                if is_aside or reader.for_fine_tuning:
                    tells_apart &= only_instruct and _may_be_the_subject(name)
                may_matter = tells_apart or (not is_aside and _has_substance(name, value))
            if may_matter and _is_new(name, value, chat):
                _refuse_column(key, chat.origin)


def _possible_choices(read: Read) -> list[str]:
    """The columns that hold a row's choices, or may do so, to judge by its gold."""
    cells, gold, chat = read.cells, read.gold, read.chat
    if (keys := find_choices(cells, chat.origin)[1]) and gold.column not in keys:
        return keys
    if re.fullmatch("[A-E]", gold.answer) and not chat.says(gold.answer):
        return [key for key in cells if _MAY_LIST_CHOICES.fullmatch(column_name(str(key)))]
    keys = [key for label, key in choice_columns(cells).items() if label.isalpha()]
    return keys if gold.answer in (str(cells[x]) for x in keys if x != gold.column) else []


def _may_be_the_subject(name: str) -> bool:
    is_an_answer = name in layouts.ANY_ANSWER_NAME or layouts.WORKING.fullmatch(name)
    return not (is_an_answer or _IDENTIFIER.fullmatch(name))


def _refuse_column(key: str, origin: str) -> NoReturn:
    raise InputError(
        f"{origin} has the column {key!r}, which nothing reads. If the model is not to see it, add "
        "it to Data.ignore_columns, or pass --ignore-column. If it is a part of the question, name "
        f'it in Data.prompt or --prompt, as in "{{{key!s:.40}}} {{question}}".'
    )


def _is_a_verdict(name: str, value: Any) -> bool:
    """Whatever its name, a false beside a demonstration may say that it is a bad one."""
    is_false = (str(x).lower() == "false" and name not in _SWITCHES for x in leaves(value))
    return bool(_VERDICTS.fullmatch(name)) or (not isinstance(value, Mapping) and any(is_false))


def _is_aside(name: str, reader: ChatReader) -> bool:
    is_gold = name in layouts.ANY_ANSWER_NAME
    if reader.for_fine_tuning:
        is_gold &= name not in layouts.REPLY_NAMES
    elif layouts.WORKING.fullmatch(name):
        return True
    return is_gold or bool(layouts.ABOUT_THE_ROW.fullmatch(name))


def _has_substance(name: str, value: Any) -> bool:
    if _PARTS.fullmatch(name):
        return True
    if isinstance(value, str):
        return len(value.split()) > MOST_WORDS_IN_A_LABEL or len(value) > 80
    return is_list(value) or isinstance(value, Mapping)


def _is_new(name: str, value: Any, chat: Chat) -> bool:
    """Whether the chat does not say it already, as a prompt repeats the question it was made of."""
    texts = [squashed(str(x)) for x in leaves(value) if not (is_blank(x) or isinstance(x, bool))]
    if name in (*layouts.DEMONSTRATION_NAMES[0], "text"):  # the same chat in another form
        last = squashed(chat.turns[-1].content)
        texts = texts[: next((at for at, text in enumerate(texts) if last in text), None)]
    return not all(text in _ROLES or chat.says(text) for text in texts)


def check_golds(reads: Sequence[Read], data: RowSettings) -> None:
    """For the maths grader."""
    broken = []
    for read in (x for x in reads if x.gold.answer):
        origin, answer = read.chat.origin, read.gold.answer
        check_is_no_index(read)
        check_is_no_object(read.gold, origin)
        if not data.answer_column:
            _check_columns_agree(read)
        if data.as_written or (answer.isascii() and answer.isdigit()):
            continue
        own = answer if (boxed := last_boxed(answer)) is None else boxed
        if reads_like_working(own):
            raise InputError(
                f"{origin} has the answer {answer!r:.40}, which reads like working, so no reply "
                f"would match it. Mark its final answer with #### or \\boxed{{}}. {IF_MEANT}"
            )
        if quick_grade(rf"\boxed{{{own}}}", answer) != 1:
            broken.append(f"{origin} ({answer[:20]!r})")
    # MATH itself has three, and its published figures count them.
    warn_of(broken, "%d answers are broken LaTeX, and would not be rewarded even in a box")
    _check_one_kind_of_column(reads)


def reads_like_working(answer: str) -> bool:
    return len(re.findall(r"(?<!\S)[^\W\d_]{2,}+(?!\S)", answer)) > MOST_WORDS_IN_AN_ANSWER


def check_is_no_object(gold: Gold, origin: str) -> None:
    """These columns often hold objects, which a table turns into text."""
    if column_name(gold.column) in ("ground_truth", "reward_model"):
        check_is_not_written_out(gold.answer, gold.column, origin)


def check_is_no_index(read: Read) -> None:
    """A number that is stored as text, and is one of the choices, means that choice."""
    answer, cells = read.gold.answer, read.cells
    if not re.fullmatch("[0-9]{1,2}", answer):
        return
    choices, keys = find_choices(cells, read.chat.origin)
    if not keys and column_name(read.gold.column) == "label":  # beside `answer0`, for one
        keys = [x for x in choice_columns(cells).values() if len(x) > 1]
        choices = [cells[key] for key in keys]
        if not keys and (lists := [x for x in read.chat.fields if is_list(cells.get(x))]):
            keys, choices = lists[:1], list(cells[lists[0]])  # as HellaSwag's `endings`
    texts = list(map(str, choices.values() if isinstance(choices, dict) else choices))
    is_text = isinstance(with_numbers(cells.get(read.gold.column, "")), str)
    is_labelled = len(keys) == 1 and isinstance(choices, dict) and answer in choices  # as in ARC
    if int(answer) <= len(texts) > 1 and not (is_labelled or (is_text and answer in texts)):
        raise InputError(
            f"{read.chat.origin}: the answer {answer} looks like an index into {keys[0]!r}, which "
            "may count from 0 or from 1. Store the right choice's letter or its text as the answer."
        )


def _check_columns_agree(read: Read) -> None:
    answer, replies = read.gold.answer, present(read.cells, [layouts.REPLY_NAMES])
    is_binary = answer.lower() in ("true", "false", "0", "1", "0.0", "1.0")
    may_be_a_verdict = is_binary and column_name(read.gold.column) == "label"
    if may_be_a_verdict and any(answer_in(str(read.cells[key])) != answer for key in replies):
        raise InputError(
            f"{read.chat.origin} is ambiguous: 'label' may be its answer, or a verdict on "
            f"{replies[0]!r}. {_NAME_ONE}"
        )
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
