"""Chats, and prompts with completions, as the tokens that fine-tuning learns."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from adaroll_jax.base.errors import InputError, some_of
from adaroll_jax.data.cells import check_is_row, present, turns_of
from adaroll_jax.data.files.json_rows import with_numbers
from adaroll_jax.data.identity import as_given
from adaroll_jax.data.question import Question
from adaroll_jax.data.settings import Data, placeholders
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
    chats = (
        [_chat_of(row, origin) for origin, row in splits["train"].rows] if "train" in splits else []
    )
    barred = {as_given(question, data.system_prompt) for question in reserved}
    keys = [as_given(chat.opening, data.system_prompt) for chat in chats]
    if leaked := [x.opening.origin for x, key in zip(chats, keys, strict=True) if key in barred]:
        logger.warning(
            "Left out %d demonstrations of held-out questions: %s", len(leaked), some_of(leaked)
        )
    if not (usable := sorted(set(keys) - barred)):
        raise InputError("there is no demonstration to train on")
    apart = set(usable[: min(int(HELD_OUT_SHARE * len(usable)), MOST_HELD_OUT)])
    if set(placeholders(data.prompt)) != {"question"}:  # it names columns that these do not have
        data = dataclasses.replace(data, prompt="{question}")
    sets: tuple[list[_Chat], list[_Chat]] = [], []
    for chat, key in zip(chats, keys, strict=True):
        if key not in barred:
            sets[key in apart].append(chat)
    return Demonstrations(*(list(_encoded(x, tokenizer, data, rules, positions)) for x in sets))


def _chat_of(row: Any, origin: str) -> _Chat:
    check_is_row(row, origin)
    chat, prompt, completion = (present(row, [x]) for x in (CHAT_NAMES, ["prompt"], ["completion"]))
    if chat and row[chat[0]] is not None:
        turns = turns_of(row[chat[0]], chat[0], origin)
        at = next((n for n, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
        opening, rest = turns[:at], turns[at:]
    elif prompt and completion:
        opening, rest = (turns_of(row[x[0]], x[0], origin) for x in (prompt, completion))
        if not isinstance(row[completion[0]], list | tuple):
            rest = [Turn("assistant", rest[0].content)]
    else:
        raise InputError(
            f"{origin} must have 'messages', or a 'prompt' and a 'completion'; it has "
            f"{', '.join(map(str, row))[:200]}"
        )
    has_reply = any(x.role == "assistant" and (x.content or x.more) for x in rest[:1])
    if not has_reply or not any(turn.role == "user" and turn.content for turn in opening):
        raise InputError(f"{origin} must have a user's turn, and then a reply of the assistant's")
    tools = row.get("tools") or ""
    tools = tools if isinstance(tools, str) else json.dumps(with_numbers(tools))
    return _Chat(Question.of_chat(opening, "", origin), rest, tools)


def _encoded(
    chats: list[_Chat], tokenizer: Tokenizer, data: Data, rules: Rules | None, positions: int
) -> Iterator[Demonstration]:
    """Each reply is learnt after the prompt that sampling would give it."""
    by_tools: dict[str, list[tuple[_Chat, int]]] = {}
    for chat in chats:
        replies = [(chat, at) for at, turn in enumerate(chat.rest) if turn.role == "assistant"]
        by_tools.setdefault(chat.tools, []).extend(replies)
    for tools, replies in by_tools.items():
        own = dataclasses.replace(data, chat_template_kwargs=_variables(data, tools, replies[0][0]))
        prompts, wholes = (
            encode_chats(
                [_up_to(x, at + n) for x, at in replies], tokenizer, own, rules, finished=n > 0
            )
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


def _variables(data: Data, tools: str, chat: _Chat) -> dict[str, Any]:
    try:
        return data.chat_template_kwargs | ({"tools": json.loads(tools)} if tools else {})
    except ValueError:
        raise InputError(f"{chat.opening.origin}: 'tools' must be a list of JSON schemas") from None


def _up_to(chat: _Chat, end: int) -> Question:
    later = (*chat.opening.later_turns, *chat.rest[:end])
    return dataclasses.replace(chat.opening, later_turns=later)


def _reply(turn: Turn, prompt: list[int], whole: list[int], tokenizer: Tokenizer) -> list[int]:
    """As the template writes it, up to its stop token. Failing that, it is its text and a stop."""
    written = whole[len(prompt) :] if whole[: len(prompt)] == prompt else []
    if stops := [at for at, token in enumerate(written) if token in tokenizer.stop_ids]:
        return written[: stops[-1] + 1]
    text = in_plain_text(turn).content
    if tokenizer.opens_thinking(prompt):
        text = text.removeprefix("<think>").lstrip("\n")
    return tokenizer.encode_replies([text])[0]
