"""The rules by which a row becomes a question with its answer."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.data import checks, damage, identity, layouts
from adaroll_jax.data.answers import (
    Gold,
    answer_in,
    breaks_off,
    gold_of,
    may_give_away,
    without_empty_answers,
)
from adaroll_jax.data.cells import as_text, present
from adaroll_jax.data.chats import Chat, ChatReader
from adaroll_jax.data.checks import Read
from adaroll_jax.data.files.csv_rows import IF_MEANT, LARGEST_ROW, TableRow
from adaroll_jax.data.files.rows import column_name
from adaroll_jax.data.messages import read_messages
from adaroll_jax.data.question import Question
from adaroll_jax.data.settings import QUESTION, RowSettings
from adaroll_jax.maths.finding import last_boxed

ROWS_VERSION = 4  # of these rules, which run.json records
HELD_OUT_SHARE = 0.2  # of a source that has no test split
_MARKED_NUMBER = re.compile(r"(?m)^#### *(-?[\d.,/]+) *$")  # with more after it, as in MetaMathQA
_INVITES_MORE = re.compile(r"(?i)\s*(?:<think>\s*)?(?:(?:okay|ok|sure)\W+)?(?:let|first)\b")


@dataclass(frozen=True)
class Reader(ChatReader):
    """Today's rules. `earlier_rules.py` overrides them for the runs of earlier releases."""

    def header_names(self) -> list[list[str]]:
        """What the header of a table must have one of, for the question and for the answer."""
        data = self.data
        asked = data.question_column
        if QUESTION not in data.prompt and self.named_in_prompt:
            asked = self.named_in_prompt[0]
        wanted = ((asked, layouts.QUESTION_NAMES), (data.answer_column, layouts.ANSWER_NAMES))
        return [
            [column_name(x) for x in dict.fromkeys([named, named.partition(".")[0]])]
            if named
            else [name for group in usual for name in group]
            for named, usual in wanted
        ]

    def read(self, row: Any, origin: str, number: int) -> tuple[Question, Read]:
        """The question's text or its answer is empty if the row's is."""
        chat, cells = self.chat(row, origin), self.cells(row)
        question, reply = _last_question(chat, number=number, level=_level(row))
        gold, started = (self._needed if self.needs_answer else self._optional)(cells, chat, reply)
        is_of_a_reply = column_name(gold.column) in (column_name(chat.column), *layouts.REPLY_NAMES)
        if is_of_a_reply or column_name(gold.column) == "solution":
            gold = Gold() if self.is_rejected(cells, by_any_score=is_of_a_reply) else gold
        check_size(origin, gold.answer, *chat.fields.values(), *(x.content for x in chat.turns))
        if self.is_a_gap(row, question.text, gold.answer):
            question = replace(question, text="")  # so it is left out, and does not draw the budget
        self.check_for_damage(row, origin, chat.used, gold.answer)
        question = replace(
            question,
            answer=gold.answer,
            other_answers=gold.others,
            needs_answer=self.needs_answer,
            started_reply=started,
        )
        return question, Read(cells, chat, gold)

    def is_a_gap(self, row: Mapping[str, Any], question: str, gold: str) -> bool:
        return not self.data.as_written and damage.is_a_gap(row, question, gold)

    def check_for_damage(
        self, row: Mapping[str, Any], origin: str, shown: Sequence[str], gold: str
    ) -> None:
        if self.data.as_written:
            return
        if isinstance(row, TableRow):  # which has no escapes
            damage.check_spreadsheet(row, origin, shown, gold)
        else:
            damage.check_backslashes(self.cells(row), origin, gold)

    def check(self, reads: Sequence[Read]) -> None:
        """What only all the rows together, or only the maths grader, can find wrong."""
        checks.check_prompt_is_filled(reads, self)
        if self.for_the_grader and self.needs_answer:
            checks.check_golds(reads, self.data)
        if not self.for_an_environment:
            checks.check_all_columns_are_read(reads, self)

    def gold(self, cells: Mapping[str, Any], origin: str) -> Gold:
        named = self.data.answer_column
        cells = cells if named else without_empty_answers(cells)
        gold = gold_of(cells, origin, named, self.data.answer_lists)
        marked = [] if gold.answer else _MARKED_NUMBER.findall(str(cells.get(gold.column)))
        return gold._replace(answer=marked[-1]) if marked else gold

    def is_rejected(self, cells: Mapping[str, Any], *, by_any_score: bool) -> bool:
        """Whether the row says that its reply is wrong, which is then no source of a gold.

        Beside a worked solution, a score is more often some model's pass rate.
        """
        keys = present(cells, [[*layouts.VERDICT_NAMES, *["weight"] * by_any_score]])
        keys += [x for x in cells if by_any_score and layouts.SCORE.fullmatch(column_name(str(x)))]
        return any(str(cells[key]).lower() in ("false", "no", "0", "0.0") for key in keys)

    def is_started(self, reply: str, column: str, answer: str) -> bool:
        """A prompt's last reply is a start. A whole chat's is a solution, unless clearly not."""
        if column_name(column) == "prompt" or breaks_off(reply):
            return True
        return bool(_INVITES_MORE.match(reply)) and not may_give_away(reply, answer)

    def identity(self, question: Question) -> bytes:
        return identity.as_given(question, self.data.system_prompt)

    def held_out_part(self, sizes: Mapping[bytes, int], allowed: Sequence[bytes]) -> list[bytes]:
        """Which of the `allowed` questions to hold out of a source, where each has `sizes` rows."""
        return identity.part_of(sizes, allowed, HELD_OUT_SHARE, self.data.eval_size)

    def to_evaluate(self, questions: list[Question]) -> list[Question]:
        distinct = identity.without_repeats(questions, self.identity)
        return identity.sample_of(distinct, self.data.eval_size, self.identity)

    def may_train_on_eval_data(self) -> bool:
        return False

    def fingerprint(self, questions: Sequence[Question], prompts: Sequence[list[int]]) -> str:
        """Changes if a prompt does, or what its reward is given, or their order."""
        described = [prompts, list(map(self.graded_by, questions))]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def graded_by(self, question: Question) -> Any:
        row = question.row
        return question.answer if row is None else [question.answer, identity.as_json(row)]

    def _needed(self, cells: Mapping[str, Any], chat: Chat, reply: str | None) -> tuple[Gold, str]:
        """The gold, and the start of a reply that the model is to continue."""
        own_columns = [*layouts.FINAL_ANSWER_NAMES, ["solution"]]
        if reply is None or self.data.answer_column or present(cells, own_columns):
            gold = self.gold(cells, chat.origin)
            return gold, self._started(reply, chat, gold)
        if others := present(cells, layouts.SOLUTION_NAMES):
            raise InputError(
                f"{chat.origin} could have its answer in the last reply or in {others[0]!r}. "
                "Remove that column, or name it in Data.answer_column or with --answer-column."
            )
        return Gold(answer_in(reply), chat.column), ""

    def _optional(
        self, cells: Mapping[str, Any], chat: Chat, reply: str | None
    ) -> tuple[Gold, str]:
        """No reward needs the answer, but a warm start may learn it, or the grader use it."""
        gold, is_named = Gold(), self.data.answer_column
        with contextlib.nullcontext() if is_named else contextlib.suppress(InputError):
            if self.for_the_grader:
                gold, started = self._needed(cells, chat, reply)
                is_prose = checks.reads_like_working(gold.answer)
                return Gold("", gold.column) if is_prose else gold, started
            gold = Gold(self.gold(cells, chat.origin).answer)
        if gold.answer or column_name(chat.column) == "prompt":
            return gold, self._started(reply, chat, gold)
        return Gold("" if self.for_the_grader else reply or ""), ""

    def _started(self, reply: str | None, chat: Chat, gold: Gold) -> str:
        is_started = reply and reply.strip() and self.is_started(reply, chat.column, gold.answer)
        if not (reply and is_started):
            return ""
        if gold.answer and last_boxed(reply) == gold.answer and not self.data.as_written:
            raise InputError(
                f"{chat.origin} ends with a reply that the model would continue, and that holds "
                f"the answer already. Remove that reply. {IF_MEANT}"
            )
        return reply


def read_prompt(prompt: Any, origin: str, data: RowSettings) -> Question:
    """Text or messages that a model is to answer, or whose last reply it is to continue."""
    if not isinstance(prompt, str | list | tuple):
        raise InputError(f"{origin} must be text or a list of messages, not {prompt!r:.60}")
    messages = read_messages(prompt, "the chat", origin, ChatReader(data).ignored)
    question, reply = _last_question(Chat(origin, messages, "the chat"))
    if not question.text:
        raise InputError(f"{origin} must end with text from the user")
    return replace(question, started_reply=reply or "")


def read_response(row: Any, origin: str, reader: Reader) -> tuple[str, Gold]:
    """The response of a row that is to be graded, and its gold."""
    keys = [present(row, [[x]]) for x in ("response", "answer")]
    if list(map(len, keys)) != [1, 1]:
        raise InputError(f"{origin} must have one 'response' field and one 'answer' field")
    response = as_text(row[keys[0][0]], "response", origin).strip()
    gold = gold_of(row, origin, "answer", reader.data.answer_lists)
    check_size(origin, response, gold.answer, *gold.others)
    if reader.is_a_gap(row, "", gold.answer):
        return response, Gold()
    reader.check_for_damage(row, origin, [], gold.answer)
    return response, gold


def check_size(origin: str, *texts: str) -> None:
    if (size := sum(map(len, texts))) > LARGEST_ROW:
        raise InputError(
            f"{origin} has {size:,} characters, and the limit is {LARGEST_ROW:,}: remove that row"
        )


def _last_question(chat: Chat, **details: Any) -> tuple[Question, str | None]:
    """The chat up to the user's or a tool's last turn, and the reply to that if it has one."""
    last, is_wanted = chat.messages[-1]
    has_reply = len(chat.messages) > 1 and last.role == "assistant"
    end = len(chat.messages) - has_reply
    if chat.turns[end - 1].role not in ("user", "tool") or chat.last_question() is None:
        raise InputError(
            f"{chat.origin}: {chat.column!r} must end with the user's question, or a reply to it"
        )
    return chat.question(end, **details), last.content * is_wanted if has_reply else None


def _level(row: Mapping[str, Any]) -> int | None:
    """MATH's "Level 3", or MATH-500's 3."""
    level = re.fullmatch(r"(?:Level )?([0-9]{1,3})", str(row.get("level")))
    return int(level[1]) if level else None
