"""Chats, and prompts with completions, as the tokens that fine-tuning learns."""

import contextlib
import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from adaroll_jax.base.errors import InputError, warn_of
from adaroll_jax.base.thinking import is_thinking
from adaroll_jax.data.cells import as_text, check_is_row, present, turns_of
from adaroll_jax.data.files.csv_rows import TableRow
from adaroll_jax.data.files.json_rows import with_numbers
from adaroll_jax.data.identity import row_key
from adaroll_jax.data.question import Question
from adaroll_jax.data.settings import QUESTION, Data, placeholders
from adaroll_jax.data.sources import Source, open_splits
from adaroll_jax.data.task import encode_chats
from adaroll_jax.episodes.call_format import in_plain_text
from adaroll_jax.episodes.rules import Rules
from adaroll_jax.model.chat import Turn
from adaroll_jax.model.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

CHAT_NAMES = ["messages", "conversations"]
HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 64


class Demonstration(NamedTuple):
    """A prompt, and the tokens after it."""

    prompt: list[int]
    tokens: list[int]
    is_own: list[bool]  # which of them are the assistant's


class Demonstrations(NamedTuple):
    """Those that are trained on, and those that give the held-out loss."""

    training: list[Demonstration]
    held_out: list[Demonstration]
    questions: Sequence[str] = ()  # the `row_key` of each, so that no branch holds one out

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()


class _Chat(NamedTuple):
    opening: Question  # the turns before the first that is learnt
    rest: list[Turn]
    tools: str  # the row's own schemas, as JSON


def read_demonstrations(
    source: Source,
    tokenizer: Tokenizer,
    data: Data,
    rules: Rules | None,
    *,
    positions: int,
    reserved: Iterable[Question],
) -> Demonstrations:
    """A chat that opens with one of the `reserved` questions is left out."""
    splits = open_splits(source, [[*CHAT_NAMES, "prompt"]], "demonstrations", data.encoding)
    rows = splits["train"].rows if "train" in splits else []
    chats = [_chat_of(row, origin) for origin, row in rows]
    barred = {row_key(question) for question in reserved}
    keys = [row_key(chat.opening) for chat in chats]
    leaked = [x.opening.origin for x, key in zip(chats, keys, strict=True) if key in barred]
    warn_of(leaked, "Left out %d demonstrations of held-out questions")
    if not (usable := sorted(set(keys) - barred)):
        raise InputError("there is no demonstration to train on")
    apart = set(usable[: min(int(HELD_OUT_SHARE * len(usable)), MOST_HELD_OUT)])
    if len(names := set(placeholders(data.prompt))) == 1:
        prompt = data.prompt.replace(f"{{{names.pop()}}}", QUESTION)
    else:
        logger.warning("Data.prompt names several columns, so the demonstrations do without it.")
        prompt = QUESTION
    data = dataclasses.replace(data, prompt=prompt)
    sets: tuple[list[_Chat], list[_Chat]] = [], []
    for chat, key in zip(chats, keys, strict=True):
        if key not in barred:
            sets[key in apart].append(chat)
    training, held_out = (list(_encoded(x, tokenizer, data, rules, positions)) for x in sets)
    return Demonstrations(training, held_out, usable)


def _chat_of(row: Any, origin: str) -> _Chat:
    check_is_row(row, origin)
    chat, prompt, completion = (present(row, [x]) for x in (CHAT_NAMES, ["prompt"], ["completion"]))
    if chat and row[chat[0]] is not None:
        turns = _turns(row[chat[0]], chat[0], origin)
        at = next((n for n, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
        opening, rest = turns[:at], turns[at:]
    elif prompt and completion:
        # Without a chat template, a space that starts the completion parts it from the prompt.
        reply = (row.untrimmed if isinstance(row, TableRow) else row)[completion[0]]
        opening = _turns(row[prompt[0]], prompt[0], origin)
        rest = _turns(reply, "completion", origin)
        if not isinstance(reply, list | tuple):
            rest = [Turn("assistant", rest[0].content)]
    else:
        raise InputError(
            f"{origin} must have 'messages', or a 'prompt' and a 'completion'; it has "
            f"{', '.join(map(str, row))[:200]}"
        )
    if (system := present(row, [["system"]])) and all(x.role != "system" for x in opening):
        text = as_text(row[system[0]], "system", origin)
        opening = [Turn("system", text)] * bool(text) + opening
    if any(x.role == "assistant" and not (x.content or x.more) for x in rest):
        raise InputError(f"{origin} has an empty reply of the assistant's")
    has_reply = any(x.role == "assistant" for x in rest[:1])
    if not has_reply or not any(turn.role == "user" and turn.content for turn in opening):
        raise InputError(f"{origin} must have a user's turn, and then a reply of the assistant's")
    tools = row.get("tools") or ""
    tools = tools if isinstance(tools, str) else json.dumps(with_numbers(tools))
    return _Chat(Question.of_chat(opening, "", origin), rest, tools)


def _turns(value: Any, name: str, origin: str) -> list[Turn]:
    """Thinking that is stored apart goes before its reply, which is where a model writes it."""
    turns = turns_of(value, name, origin)
    for at, message in enumerate(value if isinstance(value, list | tuple) else []):
        if message.get("weight") in (0, "0"):
            raise InputError(f"{origin} has a message of weight 0, but every reply is learnt")
        if thought := message.get("reasoning_content") or message.get("thinking"):
            thinking = f"<think>\n{as_text(thought, name, origin)}\n</think>\n\n"
            turns[at] = turns[at]._replace(content=thinking + turns[at].content)
    return turns


def _encoded(
    chats: list[_Chat], tokenizer: Tokenizer, data: Data, rules: Rules | None, positions: int
) -> Iterator[Demonstration]:
    """Each reply is learnt after the prompt that sampling would give it."""
    by_tools: dict[str, list[tuple[_Chat, int]]] = {}
    for chat in chats:
        replies = [(chat, at) for at, turn in enumerate(chat.rest) if turn.role == "assistant"]
        by_tools.setdefault(chat.tools, []).extend(replies)
    for tools, replies in by_tools.items():
        encode = partial(encode_chats, schemas=_schemas(tools, replies[0][0]))
        prompts, wholes = (
            encode([_up_to(x, at + n) for x, at in replies], tokenizer, data, rules, finished=n > 0)
            for n in (0, 1)
        )
        made: list[Demonstration] = []
        for (chat, at), prompt, whole in zip(replies, prompts, wholes, strict=True):
            reply = _reply(chat.rest[at], prompt, whole, tokenizer)
            if len(prompt) + len(reply) > positions:
                raise InputError(f"{chat.opening.origin} passes the model's {positions} positions")
            # Turns share one pass, unless the template rewrites earlier ones, as Qwen3's does.
            earlier = made[-1].prompt + made[-1].tokens if at else None
            if earlier and prompt[: len(earlier)] == earlier:
                given = prompt[len(earlier) :]
                made[-1].tokens.extend(given + reply)
                made[-1].is_own.extend([False] * len(given) + [True] * len(reply))
            else:
                made.append(Demonstration(prompt, reply, [True] * len(reply)))
        yield from made


def _schemas(tools: str, chat: _Chat) -> list[dict[str, Any]]:
    with contextlib.suppress(ValueError):
        schemas = json.loads(tools or "[]")
        if isinstance(schemas, list) and all(isinstance(x, dict) for x in schemas):
            return schemas
    raise InputError(f"{chat.opening.origin}: 'tools' must be a list of JSON schemas")


def _up_to(chat: _Chat, end: int) -> Question:
    later = (*chat.opening.later_turns, *chat.rest[:end])
    return dataclasses.replace(chat.opening, later_turns=later)


def _reply(turn: Turn, prompt: list[int], whole: list[int], tokenizer: Tokenizer) -> list[int]:
    """As the template writes it, up to its stop token. Failing that, it is its text and a stop."""
    written, last = [], len(prompt) - 1
    if whole[:last] == prompt[:last] and whole[last:]:
        # The prompt's last token may have merged with the reply's start, as two line breaks do.
        own, merged = (tokenizer.backend.decode([x[last]], False) for x in (prompt, whole))
        if merged.startswith(own):
            written = tokenizer.encode_piece(merged.removeprefix(own)) + whole[last + 1 :]
    if stops := [at for at, token in enumerate(written) if token in tokenizer.stop_ids]:
        return written[: stops[-1] + 1]
    text = in_plain_text(turn).content
    if tokenizer.opens_thinking(prompt):
        closing = "\n</think>\n\n" * is_thinking(text, opened=True)
        text = closing + text.removeprefix("<think>").lstrip("\n")
    return tokenizer.encode_replies([text])[0]
