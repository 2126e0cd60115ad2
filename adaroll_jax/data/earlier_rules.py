"""How earlier releases read rows, so that their runs resume on the rows that they began with.

No new run comes here. Each version had the rules of the next, apart from these:

3. Only a row's question, the columns in `Data.prompt` and lettered choices reached the model. Of a
   message it was the text and the calls, as they stood. Demonstrations had a reader of their own.
2. The rewards chose and trimmed the question's column, a listed answer was joined, a prompt lost
   its tool calls, and rows were told apart by their identifiers and their system messages.
1. Rows were held out by their last turn, repeats were evaluated, no reply was continued, and a row
   could hold control tokens.
"""

import contextlib
import itertools
import json
import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.thinking import is_thinking
from adaroll_jax.data import damage, identity, layouts
from adaroll_jax.data.answers import Gold, breaks_off, gold_of, may_give_away, without_empty_answers
from adaroll_jax.data.cells import as_listed_text, as_text, find, present
from adaroll_jax.data.chats import Chat
from adaroll_jax.data.checks import Read, check_is_no_object
from adaroll_jax.data.demonstrations import (
    HELD_OUT_SHARE,
    MOST_HELD_OUT,
    Demonstrations,
    in_few_passes,
    read_demonstrations,
)
from adaroll_jax.data.files.csv_rows import TableRow
from adaroll_jax.data.files.json_rows import with_numbers
from adaroll_jax.data.files.rows import column_name
from adaroll_jax.data.messages import Message
from adaroll_jax.data.question import Question
from adaroll_jax.data.reader import HELD_OUT_SHARE as SHARE_OF_ROWS
from adaroll_jax.data.reader import ROWS_VERSION, Reader
from adaroll_jax.data.rendering import Renderer
from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.data.settings import QUESTION, RowSettings, filled, placeholders
from adaroll_jax.data.sources import Source, open_splits
from adaroll_jax.model.call_format import with_calls_as_text
from adaroll_jax.model.chat import Turn

_ROLES = {"human": "user", "gpt": "assistant"}


def readers_of(
    version: int, data: RowSettings, *, is_reward_named: bool = False
) -> tuple[Reader, Callable[..., Demonstrations]]:
    """What reads the rows of a run that has this `rows_version`, and its demonstrations."""
    if version == ROWS_VERSION:
        return Reader(data), read_demonstrations
    lists = data.answer_lists if version > 2 else "all"
    data = replace(data, as_written=True, answer_lists=lists)
    data = replace(data, control_tokens=True) if version == 1 else data
    reader = EarlierReader(data, version=version, is_reward_named=is_reward_named)
    return reader, _read_demonstrations


@dataclass(frozen=True)
class EarlierReader(Reader):
    """It refuses nothing, since the run's fingerprint shows whether its rows have changed."""

    version: int = 3
    is_reward_named: bool = False  # whether `Data.reward` names one function

    def cells(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        unknown = [] if self.data.answer_column else present(row, layouts.FINAL_ANSWER_NAMES[-1:])
        return {key: x for key, x in row.items() if key not in unknown}

    def chat(self, row: Mapping[str, Any], origin: str) -> Chat:
        fields = self._fields(row, origin) if self.version > 1 else {}
        name, cell = self._question(row, origin, fields)
        strips = column_name(name) != "prompt" if self.version > 2 else self.needs_answer
        turns = _turns(cell, origin)
        has_reply = len(turns) > 1 and turns[-1].role == "assistant"
        for at, turn in enumerate(turns[: len(turns) - has_reply]):
            content = turn.content.strip() if strips else turn.content
            turns[at] = Turn(turn.role, content, turn.more if self.version > 2 else None)
        return Chat(origin, list(map(Message, turns)), name, cell, fields=fields)

    def choices(self, value: Any, row: Mapping[str, Any], origin: str) -> Any:
        golds = [str(row[name]).strip() for name in present(self.cells(row), layouts.ANSWER_NAMES)]
        is_a_list = self.version > 2 and isinstance(value, list) and value
        if not is_a_list or re.match(r"\(?A[.):]", str(value[0])):
            return value
        lettered = dict(zip(string.ascii_uppercase, value, strict=False))
        return lettered if any(x in lettered and x not in value for x in golds) else value

    def is_a_gap(self, row: Mapping[str, Any], question: str, gold: str) -> bool:
        is_total = damage.is_total(row, question)
        is_checked = self.version > 2 and self.for_the_grader
        return is_checked and bool(is_total or damage.ERROR_VALUE.fullmatch(gold))

    def is_rejected(self, cells: Mapping[str, Any], *, by_any_score: bool) -> bool:
        return False

    def check(self, reads: Sequence[Read]) -> None:
        pass

    def gold(self, cells: Mapping[str, Any], origin: str) -> Gold:
        named = self.data.answer_column
        cells = without_empty_answers(cells) if self.version > 2 and not named else cells
        gold = gold_of(cells, origin, named, self.data.answer_lists)
        check_is_no_object(gold, origin)
        return gold

    def is_started(self, reply: str, column: str, answer: str) -> bool:
        is_clear = column_name(column) == "prompt" or breaks_off(reply)
        is_read = self.version > 1 or not self.needs_answer
        return is_read and (is_clear or not may_give_away(reply, answer))

    def identity(self, question: Question) -> bytes:
        if self.version != 2:
            return (
                super().identity(question) if self.version > 2 else identity.of_text(question.text)
            )
        if not question.is_episode:
            return identity.of_prompt(question)
        row = identity.as_json(question.row)  # one that holds an object is unlike any other
        is_opaque = ascii(row) != ascii(identity.as_json(question.row, other=lambda _: None))
        others = [row, is_opaque and question.origin]
        return identity.digest_with(identity.of_prompt(question), others)

    def held_out_part(self, sizes: Mapping[bytes, int], allowed: Sequence[bytes]) -> list[bytes]:
        return list(allowed[: min(self.data.eval_size, int(SHARE_OF_ROWS * len(sizes)))])

    def to_evaluate(self, questions: list[Question]) -> list[Question]:
        if self.version > 1:
            return super().to_evaluate(questions)
        return sorted(questions, key=self.identity)[: self.data.eval_size]

    def may_train_on_eval_data(self) -> bool:
        return self.version < 3

    def graded_by(self, question: Question) -> Any:
        is_answer_alone = self.version == 1 and question.needs_answer
        return question.answer if is_answer_alone else super().graded_by(question)

    def _question(self, row: Mapping[str, Any], origin: str, fields: dict[str, str]) -> Any:
        """Its column and its value."""
        prompt, named = self.data.prompt, self.data.question_column
        if QUESTION not in prompt:
            return "Data.prompt", filled(prompt, fields) * any(map(str.strip, fields.values()))
        usual = layouts.QUESTION_NAMES
        is_named = not self.for_a_reward or self.is_reward_named
        if self.version < 3 and self.needs_answer and is_named:
            usual = [["question"], ["problem"], ["prompt", *usual[3]], ["input"]]
        name, cell = find(row, named, usual, origin, "question")
        in_prompt = set(map(column_name, placeholders(prompt))) if self.version > 1 else set()
        inputs = [] if "input" in in_prompt else present(row, [["input"]])
        if column_name(name) == "instruction" and not named and len(inputs) == 1:
            parts = [as_text(row[key], key, origin).strip() for key in (name, *inputs)]
            return name, "\n\n".join(filter(None, parts))
        for key in present(row, [layouts.CHOICE_NAMES]) if isinstance(cell, str) else []:
            choices = self.choices(row[key], row, origin)
            is_new = choices is not row[key] and column_name(key) not in in_prompt
            if is_new and not all(str(choice) in cell for choice in row[key]):
                return name, f"{cell.rstrip()}\n{as_listed_text(choices, key, origin)}"
        return name, cell


@contextlib.contextmanager
def _as_they_were() -> Iterator[None]:
    """The run's own rows were checked when it began, so any that cannot be read are others."""
    try:
        yield
    except (LookupError, AttributeError, TypeError, json.JSONDecodeError):
        raise InputError(
            "these rows are not those that the run began with. Put those back, or branch the run."
        ) from None


@_as_they_were()
def _turns(value: Any, origin: str) -> list[Turn]:
    if not isinstance(value, list | tuple):
        return [Turn("user", as_text(value, "content", origin))]
    turns = []
    for message in value:
        role = str(message.get("role", message.get("from"))).lower()
        content = message.get("content", message.get("value"))
        parts = content if isinstance(content, list) else [content]
        texts = (x.get("text") if isinstance(x, Mapping) else x for x in parts)
        text = "".join(as_text(x, "content", origin) for x in texts)
        kept = ("tool_calls", "tool_call_id", "name")
        more = {key: with_numbers(message[key]) for key in kept if message.get(key)}
        is_of_tools = "tool_calls" in more or role == "tool"
        turns.append(Turn(_ROLES.get(role, role), text, more if more and is_of_tools else None))
    return turns or [Turn("user", "")]


@_as_they_were()
def _read_demonstrations(
    source: Source, given: Renderer, *, positions: int, reserved: Iterable[Question]
) -> Demonstrations:
    data = given.data
    names = placeholders(data.prompt)
    prompt = data.prompt.replace(f"{{{names[0]}}}", QUESTION) if len(names) == 1 else QUESTION
    data = replace(data, prompt=prompt, as_written=True)
    split = open_splits(source, [[*layouts.CHAT_NAMES, "prompt"]], "demonstrations", data)["train"]
    chats = [_demonstration(row, origin) for origin, row in split.rows]
    keys = [identity.row_key(chat.question(chat.replies()[0])) for chat in chats]
    usable = sorted(set(keys) - set(map(identity.row_key, reserved)))
    count = min(int(HELD_OUT_SHARE * len(usable)), MOST_HELD_OUT)
    renderer = Renderer(given.tokenizer, data, given.schemas)

    def encoded(wanted: set[str]) -> list[TokenSequence]:
        by_tools: dict[str, list[Chat]] = {}
        for chat in itertools.compress(chats, (key in wanted for key in keys)):
            by_tools.setdefault(chat.cell, []).append(chat)
        in_order = itertools.chain(*by_tools.values())
        passes = (in_few_passes(_replies(x, renderer), x.origin, positions) for x in in_order)
        return list(itertools.chain(*passes))

    return Demonstrations(encoded(set(usable[count:])), encoded(set(usable[:count])), usable)


def _demonstration(row: Any, origin: str) -> Chat:
    """Its `cell` is its tools, as JSON."""

    def messages(value: Any, *, wanted: bool) -> list[Message]:
        turns = _turns(value, origin)
        for at, message in enumerate(value if isinstance(value, list | tuple) else []):
            if thought := message.get("reasoning_content") or message.get("thinking"):
                content = f"<think>\n{thought}\n</think>\n\n{turns[at].content}"
                turns[at] = turns[at]._replace(content=content)
        return [Message(turn, wanted) for turn in turns]

    if (whole := present(row, [layouts.CHAT_NAMES])) and row[whole[0]] is not None:
        chat = Chat(origin, messages(row[whole[0]], wanted=True))
    else:
        prompt, completion = (find(row, x, [], origin, x)[0] for x in ("prompt", "completion"))
        reply = (row.untrimmed if isinstance(row, TableRow) else row)[completion]
        reply = reply if isinstance(reply, list | tuple) else [{"role": "gpt", "content": reply}]
        chat = Chat(origin, messages(row[prompt], wanted=False) + messages(reply, wanted=True))
    system = [as_text(row[key], key, origin) for key in present(row, [["system"]])]
    if any(system) and all(x.role != "system" for x in chat.turns[: chat.replies()[0]]):
        chat.messages.insert(0, Message(Turn("system", system[0])))
    tools = row.get("tools") or ""
    chat.cell = tools if isinstance(tools, str) else json.dumps(with_numbers(tools))
    chat.template_kwargs = {"tools": x} if (x := json.loads(chat.cell or "[]")) else {}
    return chat


def _replies(chat: Chat, renderer: Renderer) -> Iterator[tuple[list[int], list[int]]]:
    """As the template writes each, up to its stop token. Failing that, its text and a stop."""
    asked, tokenizer = chat.last_question(chat.replies()[0]), renderer.tokenizer
    for at in chat.replies():
        texts = [renderer.text(chat.question(at + n, asked), finished=n > 0) for n in (0, 1)]
        prompt, whole = renderer.encode(texts)
        written, last = [], len(prompt) - 1
        if whole[:last] == prompt[:last] and whole[last:]:
            own, merged = (tokenizer.backend.decode([x[last]], False) for x in (prompt, whole))
            if merged.startswith(own):
                written = tokenizer.encode_piece(merged.removeprefix(own)) + whole[last + 1 :]
        if stops := [n for n, token in enumerate(written) if token in tokenizer.stop_ids]:
            yield prompt, written[: stops[-1] + 1]
            continue
        text = with_calls_as_text(chat.turns[at]).content
        if tokenizer.opens_thinking(prompt):
            closing = "\n</think>\n\n" * is_thinking(text, opened=True)
            text = closing + text.removeprefix("<think>").lstrip("\n")
        yield prompt, tokenizer.encode_replies([text])[0]
