"""Turns any row into a chat, for RL and for fine-tuning alike."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.data import layouts
from adaroll_jax.data.cells import (
    as_listed_text,
    as_structure,
    as_text,
    check_is_not_written_out,
    find,
    is_a_chat,
    is_empty,
    is_list,
    present,
)
from adaroll_jax.data.choices import as_shown, find_choices, labelled
from adaroll_jax.data.files.csv_rows import TableRow
from adaroll_jax.data.files.rows import ArrowRow, column_name
from adaroll_jax.data.messages import Message, is_wanted, read_messages, read_tools, without_nulls
from adaroll_jax.data.question import Question
from adaroll_jax.data.settings import QUESTION, RowSettings, filled, placeholders
from adaroll_jax.model.chat import Turn, check_variables


@dataclass
class Chat:
    """All that a row says to the model, and any replies that it has."""

    origin: str
    messages: list[Message]
    column: str = "Data.prompt"  # that the messages came from
    cell: Any = None  # which holds them so
    used: list[str] = field(default_factory=list)  # every column that went into the chat
    fields: dict[str, str] = field(default_factory=dict)  # the columns that `Data.prompt` names
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # with the row's "tools"
    reply_column: str = ""  # if a reply came from another
    bare_question: str = ""  # if a context or choices were added to it

    @property
    def turns(self) -> list[Turn]:
        return [message.turn for message in self.messages]

    def says(self, text: str) -> bool:
        """Whether its turns or its fields hold these very words."""
        said = squashed(" ".join([*self.fields.values(), *(x.content for x in self.turns)]))
        words = squashed(text)
        return words in said and (
            len(words) > 40 or bool(re.search(rf"(?<!\w){re.escape(words)}(?!\w)", said))
        )

    def replies(self) -> list[int]:
        """The places of the assistant's turns that the row lets be learnt."""
        roles = [turn.role for turn in self.turns]
        first = roles.index("user") if "user" in roles else len(roles)  # a greeting has no prompt
        numbered = enumerate(self.messages[first:], start=first)
        return [at for at, (turn, wanted) in numbered if wanted and turn.role == "assistant"]

    def last_question(self, end: int | None = None) -> int | None:
        """The place of the user's last turn before `end`."""
        turns = enumerate(self.turns[:end])
        return max((at for at, turn in turns if turn.role == "user"), default=None)

    def question(self, end: int | None = None, asked: int | None = None, **more: Any) -> Question:
        """The turns before `end`. The one at `asked`, or else the user's last, is the question."""
        turns, asked = tuple(self.turns[:end]), self.last_question(end) if asked is None else asked
        assert asked is not None
        more |= {"earlier_turns": turns[:asked], "later_turns": turns[asked + 1 :]}
        more |= {"fields": tuple(self.fields.items()), "template_kwargs": self.template_kwargs}
        return Question(turns[asked].content, "", self.origin, bare_text=self.bare_question, **more)


@dataclass(frozen=True)
class ChatReader:
    """Reads the rows of RL, or with `for_fine_tuning` those that demonstrate a reply."""

    data: RowSettings
    for_fine_tuning: bool = False
    needs_answer: bool = True
    for_an_environment: bool = False  # whose rows may hold what the model is to find out
    for_a_reward: bool = False  # of the user's
    is_read_by_a_reward: Callable[[str], bool] = lambda column: False
    for_the_grader: bool = True  # the maths grader

    @functools.cached_property
    def ignored(self) -> set[str]:
        return set(map(column_name, self.data.ignore_columns))

    @functools.cached_property
    def named_in_prompt(self) -> list[str]:
        """Apart from {question}, and from the gold, which must never reach the prompt."""
        barred = {"answer"}
        if self.needs_answer:
            barred = layouts.ANY_ANSWER_NAME | {column_name(self.data.answer_column or "answer")}
        if QUESTION not in self.data.prompt:
            barred -= {"target"}  # it is then the question, as Countdown's is
        barred |= self.ignored | {"question"}
        names = placeholders(self.data.prompt)
        return [x for x in names if column_name(x.partition(".")[0]) not in barred]

    def cells(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """The columns that may be read."""
        row = row.unpadded() if isinstance(row, ArrowRow) else row
        if not self.ignored:
            return row
        ignored = self.ignored
        if not self.for_fine_tuning:
            ignored = ignored - {column_name(self.data.answer_column or "")}
        return {key: x for key, x in row.items() if column_name(str(key)) not in ignored}

    def chat(self, row: Mapping[str, Any], origin: str) -> Chat:
        cells = with_gold = self.cells(row)
        chat, end = self._asked(cells, origin), None
        if self.for_fine_tuning:
            self._add_completion(chat, cells, row)
            end = min(chat.replies(), default=None)
        elif gold := present(cells, [[column_name(self.data.answer_column or "")]]):
            # The gold must never reach the prompt.
            cells = {key: x for key, x in cells.items() if key not in gold}
        outer, _, inner = (self.data.question_column or "").rpartition(".")
        if outer and isinstance(beside := cells.get(outer), Mapping):  # as in an API's request
            cells = {**cells, **{key: x for key, x in self.cells(beside).items() if key != inner}}
        if (asked := chat.last_question(end)) is not None:
            if self.for_fine_tuning:
                self._fill_in_fields(chat, asked)
            if QUESTION in self.data.prompt and not self.for_an_environment:
                self._add_to_question(chat, asked, cells, with_gold)
        if not self.for_an_environment:
            self._add_history(chat, cells)
            self._add_tools(chat, cells)
        self._add_system_prompt(chat, cells)
        self._add_template_kwargs(chat, cells)
        return chat

    def choices(self, value: Any, row: Mapping[str, Any], origin: str) -> Any:
        """As `Data.prompt` shows them."""
        return value if is_empty(value) else labelled(value, row, origin) or value

    def _asked(self, cells: Mapping[str, Any], origin: str) -> Chat:
        fields, prompt = self._fields(cells, origin), self.data.prompt
        has_all_fields = len(fields) == len(self.named_in_prompt)
        if QUESTION not in prompt and has_all_fields and not self._is_a_whole_chat(cells):
            text = filled(prompt, fields) if any(map(str.strip, fields.values())) else ""
            messages = [Message(Turn("user", text))]
            return Chat(origin, messages, cell=text, used=list(fields), fields=fields)

        named, usual = self.data.question_column, layouts.QUESTION_NAMES
        if self.for_fine_tuning:
            usual = layouts.DEMONSTRATION_NAMES
            if named and not present(cells, [[column_name(x)] for x in (named, *named.split("."))]):
                named = None  # it is then a column of RL's rows alone
        # Rows of several layouts in one table have nulls for the others' columns.
        given = {key: x for key, x in cells.items() if x is not None}
        among = given if present(given, usual) and not named else cells
        name, cell = find(among, named, usual, origin, "question")
        chat = Chat(origin, [], name, cell, [name, named or name, *fields], fields)
        if column_name(name) == "instruction" and not named:
            chat.cell = cell = self._with_alpacas_input(chat, cells)
        if isinstance(cell, str) and column_name(name) != "prompt":
            cell = cell.strip()  # a prompt is given as it stands, since its last space may be meant
        chat.messages = self._messages(cell, name, origin)
        return chat

    def _is_a_whole_chat(self, cells: Mapping[str, Any]) -> bool:
        chats = present(cells, layouts.DEMONSTRATION_NAMES[:1])
        return self.for_fine_tuning and any(not is_empty(cells[key]) for key in chats)

    def _messages(self, cell: Any, name: str, origin: str) -> list[Message]:
        column, text = column_name(name), cell if isinstance(cell, str) else ""
        if column in layouts.DEMONSTRATION_NAMES[0] and re.match(r'\[\s*\{\s*"', text):
            cell = as_structure(text, name, origin)
        elif is_a_chat(text) or (column == "prompt" and text.startswith("[{")):
            check_is_not_written_out(text, name, origin)
        return read_messages(cell, name, origin, self.ignored)

    def _fields(self, cells: Mapping[str, Any], origin: str) -> dict[str, str]:
        """Each column that the prompt names, as text. Beside {question}, other braces may stay."""
        fields, are_needed = {}, QUESTION not in self.data.prompt and not self.for_fine_tuning
        for name in self.named_in_prompt:
            if are_needed or present(cells, [[column_name(x)] for x in (name, name.split(".")[0])]):
                value = find(cells, name, [], origin, "prompt")[1]
                if column_name(name) in layouts.CHOICE_NAMES:
                    value = self.choices(value, cells, origin)
                fields[name] = as_listed_text(value, name, origin)
        return fields

    def _with_alpacas_input(self, chat: Chat, cells: Mapping[str, Any]) -> Any:
        if not (inputs := self._unused(chat, cells, ["input"])):
            return chat.cell
        parts = [as_text(cells[key], key, chat.origin).strip() for key in (chat.column, *inputs)]
        return "\n\n".join(filter(None, parts))

    def _add_completion(self, chat: Chat, cells: Mapping[str, Any], row: Mapping[str, Any]) -> None:
        """Only the completion is learnt, so any replies in its prompt are context."""
        ends_in_a_reply, names = chat.turns[-1].role == "assistant", layouts.COMPLETION_NAMES
        is_whole = column_name(chat.column) in layouts.DEMONSTRATION_NAMES[0]
        left = {key: x for key, x in cells.items() if key not in chat.used}
        given = {key: x for key, x in left.items() if not is_empty(x)}
        if is_whole and chat.replies():  # which need no other column
            keys = present(given, names[:1] if ends_in_a_reply else names[:2])
        else:
            keys = present(given, names[:2]) or present(left, names)
            # The column that is named may hold the reply, or only the final answer for RL.
            for key in present(left, [[column_name(self.data.answer_column or "")]]):
                is_final = column_name(key) in layouts.ANY_ANSWER_NAME or any(
                    str(left[key]) in str(left[other]) for other in keys
                )
                keys += [] if keys and is_final else [key]
        if len(keys) > 1:
            raise InputError(
                f"{chat.origin} could have its reply in {keys[0]!r} or in {keys[1]!r}. Add the "
                "other one to Data.ignore_columns."
            )
        if keys:
            completion = self._completion(keys[0], cells, row, chat.origin)
            chat.used.append(keys[0])
            chat.reply_column = keys[0]
            if [x.turn for x in completion[: len(chat.turns)]] == chat.turns:  # as DPO's rows do
                completion = completion[len(chat.turns) :] or completion
            if [x.turn for x in completion] != chat.turns[-len(completion) :]:  # or it is a copy
                if ends_in_a_reply and not is_list(cells[keys[0]]):
                    raise InputError(
                        f"{chat.origin}: {chat.column!r} ends with a reply, and {keys[0]!r} holds "
                        "another. Join them, or add that column to Data.ignore_columns."
                    )
                chat.messages = [Message(x, is_wanted=False) for x in chat.turns] + completion
        elif not is_whole and all(turn.role != "assistant" for turn in chat.turns):
            raise InputError(
                f"{chat.origin} must have a reply of the assistant's, in its 'messages' or in a "
                f"'completion'; it has {', '.join(map(str, cells))[:200]}. If one of those holds "
                "the reply, name it in Data.answer_column."
            )
        chat.used += present(cells, [layouts.MARK_NAMES])
        if not is_wanted({k: x for k, x in left.items() if k not in keys}, chat.origin):
            chat.messages = [Message(turn, is_wanted=False) for turn in chat.turns]

    def _completion(
        self, key: str, cells: Mapping[str, Any], row: Mapping[str, Any], origin: str
    ) -> list[Message]:
        if is_list(cells[key]) and len(cells[key]):
            return read_messages(cells[key], key, origin, self.ignored)
        # Without a chat template, a space that starts the completion parts it from the prompt.
        value = row.untrimmed[key] if isinstance(row, TableRow) else cells[key]
        text = "" if is_empty(value) else as_text(value, "completion", origin)
        return [Message(Turn("assistant", text))]

    def _fill_in_fields(self, chat: Chat, asked: int) -> None:
        """A demonstration may lack the columns that RL's rows give to `Data.prompt`.

        Its question then fills the prompt's only name, or has the prompt's form already.
        """
        prompt, (turn, wanted) = self.data.prompt, chat.messages[asked]
        lacking = [name for name in self.named_in_prompt if name not in chat.fields]
        if found := _as_filled(prompt, [*lacking, "question"], chat.fields, turn):
            turn = turn._replace(content=found.pop("question", turn.content))
            chat.fields = {name: (chat.fields | found)[name] for name in self.named_in_prompt}
        elif QUESTION not in prompt and lacking == self.named_in_prompt and len(lacking) == 1:
            chat.fields = {lacking[0]: turn.content}
        if QUESTION not in prompt and len(chat.fields) == len(self.named_in_prompt):
            turn = turn._replace(content=filled(prompt, chat.fields) if turn.content else "")
        chat.messages[asked] = Message(turn, wanted)

    def _add_to_question(
        self, chat: Chat, asked: int, cells: Mapping[str, Any], with_gold: Mapping[str, Any]
    ) -> None:
        """Its context goes before it and its choices after it, unless the chat has them already."""
        turn, wanted = chat.messages[asked]
        if not (text := turn.content).strip():
            return
        for key in reversed(self._unused(chat, cells, layouts.CONTEXT_NAMES)):
            if not chat.says(context := as_listed_text(cells[key], key, chat.origin).strip()):
                text = f"{context}\n\n{text}"
        # The gold says whether they need letters. Its column is no choice, whatever its name.
        golds = [x for key, x in with_gold.items() if key not in cells]
        choices, keys = find_choices({**cells, "": golds} if golds else cells, chat.origin)
        is_new = self._unused(chat, cells, list(map(column_name, keys)))
        if is_new and (listed := as_shown(choices, turn.content, chat.origin)):
            text = f"{text.rstrip()}\n{listed}"
        chat.bare_question = turn.content if text != turn.content else ""
        chat.messages[asked] = Message(turn._replace(content=text), wanted)

    def _add_history(self, chat: Chat, cells: Mapping[str, Any]) -> None:
        """Alpaca's earlier turns, as pairs of a question and its reply."""
        if column_name(chat.column) != "instruction":
            return
        for key in self._unused(chat, cells, ["history"]):
            pairs = as_structure(cells[key], key, chat.origin)
            if not is_list(pairs) or not all(is_list(x) and len(x) == 2 for x in pairs):
                raise InputError(
                    f"{chat.origin}: {key!r} must list pairs of a question and a reply"
                )
            wanted = chat.messages[-1].is_wanted
            chat.messages[:0] = [
                Message(Turn(role, as_text(text, key, chat.origin)), wanted)
                for pair in pairs
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]

    def _add_tools(self, chat: Chat, cells: Mapping[str, Any]) -> None:
        for key in self._unused(chat, cells, layouts.TOOL_NAMES):
            tools = chat.template_kwargs.get("tools", []) + read_tools(cells[key], key, chat.origin)
            # No part of a schema is null but a default, so any other null is what Arrow added.
            chat.template_kwargs |= {"tools": without_nulls(tools, keep="default")} if tools else {}

    def _add_system_prompt(self, chat: Chat, cells: Mapping[str, Any]) -> None:
        for key in self._unused(chat, cells, layouts.SYSTEM_NAMES):
            text, first = as_text(cells[key], key, chat.origin), chat.turns[0]
            if first.role != "system":
                chat.messages.insert(0, Message(Turn("system", text)))
            elif squashed(text) not in squashed(first.content):
                raise InputError(
                    f"{chat.origin} has a system message, and another in {key!r}. Keep one, or "
                    "add that column to Data.ignore_columns."
                )

    def _add_template_kwargs(self, chat: Chat, cells: Mapping[str, Any]) -> None:
        for key in self._unused(chat, cells, ["chat_template_kwargs", "enable_thinking"]):
            given = cells[key]
            if column_name(key) == "enable_thinking":
                given = {"enable_thinking": as_structure(str(given).lower(), key, chat.origin)}
            if not isinstance(given := as_structure(given, key, chat.origin), Mapping):
                raise InputError(f"{chat.origin}: {key!r} must be an object, not {given!r:.60}")
            check_variables(given := without_nulls(given), chat.origin)
            if "tools" in given:
                given["tools"] = read_tools(given["tools"], "tools", chat.origin)
            chat.template_kwargs |= given

    @staticmethod
    def _unused(chat: Chat, cells: Mapping[str, Any], names: Sequence[str]) -> list[str]:
        """Those of these columns that hold something new. From now on they count as used."""
        if keys := present(cells, [names]):
            used = {column_name(name.partition(".")[0]) for name in chat.used}
            keys = [key for key in keys if column_name(key) not in used]
            chat.used += keys
        return [key for key in keys if not is_empty(cells[key])]


def squashed(text: str) -> str:
    return " ".join(text.split())


def _as_filled(
    template: str, names: list[str], known: Mapping[str, str], turn: Turn
) -> dict[str, str] | None:
    """The text for each of `names` with which the template gives the turn's content, if any."""
    marks = {name: f"\0{name}\0" for name in names}
    pieces = filled(template, {**known, **marks}).split("\0")
    pattern = "(.*?)".join(map(re.escape, pieces[::2]))
    found = re.fullmatch(pattern, turn.content, re.DOTALL)
    return found and dict(zip(pieces[1::2], found.groups(), strict=True))  # type: ignore[return-value]
