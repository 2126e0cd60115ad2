"""Chats with their replies, as the tokens that fine-tuning learns."""

import collections
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from adaroll_jax.base.errors import InputError, warn_of
from adaroll_jax.data import layouts
from adaroll_jax.data.answers import Gold
from adaroll_jax.data.chats import Chat
from adaroll_jax.data.checks import Read, check_is_no_index
from adaroll_jax.data.identity import part_of, row_key
from adaroll_jax.data.messages import without_nulls
from adaroll_jax.data.question import Question
from adaroll_jax.data.reader import Reader, check_size
from adaroll_jax.data.rendering import Renderer
from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.data.sources import Source, open_splits
from adaroll_jax.model.chat import Turn
from adaroll_jax.model.tokenizer import Tokenizer

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 64
_OPEN_THINKING = re.compile(r"<think>\s*\Z")


class Demonstrations(NamedTuple):
    """Those that are trained on, and those that give the held-out loss."""

    training: list[TokenSequence]
    held_out: list[TokenSequence]
    questions: Sequence[str] = ()  # the `row_key` of each, so that no branch holds one out

    def fingerprint(self) -> str:
        parts = (self.training, self.held_out)
        listed = ([(x.prompt, x.tokens.tolist(), x.mask.tolist()) for x in part] for part in parts)
        described = [*listed, self.questions]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def read_demonstrations(
    source: Source, renderer: Renderer, *, positions: int, reserved: Iterable[Question]
) -> Demonstrations:
    """A chat that answers one of the `reserved` questions is left out."""
    reserved = list(reserved)
    reserved += [Question(x.bare_text, "", "") for x in reserved if x.bare_text]
    barred, chats, leaked, questions = set(map(row_key, reserved)), [], [], set[str]()
    reader = Reader(renderer.data, for_fine_tuning=True, for_the_grader=False)
    for chat in _read_chats(source, reader):
        if barred.isdisjoint(keys := _keys(chat)):
            chats.append((keys[-1], chat))
            questions.update(keys)
        else:
            leaked.append(chat.origin)
    warn_of(leaked, "Left out %d demonstrations of held-out questions")
    if not chats:
        raise InputError("there is no demonstration to train on")

    sizes = collections.Counter(key for key, _ in chats)
    apart = set(part_of(sizes, sorted(sizes), HELD_OUT_SHARE, MOST_HELD_OUT))
    training, held_out = (
        _encoded([chat for key, chat in chats if (key in apart) == is_apart], renderer, positions)
        for is_apart in (False, True)
    )
    return Demonstrations(training, held_out, sorted(questions))


def in_few_passes(
    replies: Iterable[tuple[list[int], list[int]]], origin: str, positions: int
) -> list[TokenSequence]:
    """A chat's replies share one pass, unless the template rewrites earlier turns, as Qwen3's does.

    Each of `replies` is a prompt, and the tokens to learn after it.
    """
    made: list[TokenSequence] = []
    for prompt, reply in replies:
        if len(prompt) + len(reply) > positions:
            raise InputError(f"{origin} passes the model's {positions} positions")
        earlier = made[-1].all_tokens() if made else []
        if not earlier or prompt[: len(earlier)] != earlier:
            made.append(TokenSequence(prompt))
            earlier = prompt
        made[-1] = made[-1].with_context(prompt[len(earlier) :]).with_reply(reply)
    return made


def _read_chats(source: Source, reader: Reader) -> list[Chat]:
    asked = [
        *reader.header_names()[0],
        *(x for group in layouts.DEMONSTRATION_NAMES for x in group),
    ]
    splits = open_splits(source, [asked], "demonstrations", reader.data)
    if "train" not in splits:
        raise InputError(f"the demonstrations {source!s:.80} have no train split")
    reads = []
    empty: list[str] = []
    unwanted: list[str] = []
    for origin, row in splits["train"].rows:
        chat = reader.chat(row, origin)
        check_size(origin, *(turn.content for turn in chat.turns))
        if not (replies := chat.replies()):
            (empty if all(x.is_wanted for x in chat.messages) else unwanted).append(origin)
            continue
        question, last = chat.question(replies[0]).text, chat.turns[replies[-1]]
        if len(replies) > 1 and any(_is_empty(chat.turns[at]) for at in replies):
            raise InputError(f"{origin} has an empty reply of the assistant's")
        if not question.strip() or _is_empty(last) or reader.is_a_gap(row, question, last.content):
            empty.append(origin)
            continue
        reader.check_for_damage(row, origin, chat.used, last.content)
        reads.append(Read(reader.cells(row), chat, Gold(last.content.strip(), chat.reply_column)))
        check_is_no_index(reads[-1])
    _remove_padding(
        [call["function"] for x in reads for turn in x.chat.turns for call in turn.calls]
    )
    reader.check(reads)
    warn_of(empty, "Left out %d demonstrations with an empty question or reply")
    warn_of(unwanted, "Left out %d demonstrations that are marked as not to be learnt")
    return [read.chat for read in reads]


def _remove_padding(calls: list[dict[str, Any]]) -> None:
    """If calls of different tools all have the same arguments, Arrow has padded them with nulls."""
    if len({x["name"] for x in calls}) > 1 and len({tuple(x["arguments"]) for x in calls}) == 1:
        for call in calls:
            call["arguments"] = without_nulls(call["arguments"])


def _is_empty(reply: Turn) -> bool:
    return not (reply.content.strip() or reply.calls)


def _keys(chat: Chat) -> list[str]:
    """Of each question that it answers, alone and after its earlier turns. The whole comes last."""
    asked = dict.fromkeys(chat.last_question(at) for at in chat.replies())
    questions = [chat.question(at + 1) for at in asked if at is not None]
    questions.insert(0, chat.question(chat.replies()[0]))
    alone = [dataclasses.replace(q, earlier_turns=()) for q in questions if q.earlier_turns]
    return list(map(row_key, alone + questions))


def _encoded(chats: list[Chat], renderer: Renderer, positions: int) -> list[TokenSequence]:
    """Each reply is learnt after the prompt that sampling would give it."""
    texts = [text for chat in chats for pair in _rendered(chat, renderer) for text in pair]
    prompts, tokenizer = iter(renderer.encode(texts[::2])), renderer.tokenizer
    endings = iter(tokenizer.encode(texts[1::2], add_special_tokens=False))

    def tokens() -> tuple[list[int], list[int]]:
        prompt, ending = next(prompts), next(endings)
        if not renderer.has_template:
            return prompt, _up_to_its_stop(ending, tokenizer)
        # The prompt's last token may merge with the reply's start, as two line breaks do.
        shared = len(prompt)
        while ending[:shared] != prompt[:shared]:
            shared -= 1
        return ending[:shared], _up_to_its_stop(ending[shared:], tokenizer)

    passes = (in_few_passes([tokens() for _ in x.replies()], x.origin, positions) for x in chats)
    return [demonstration for of_a_chat in passes for demonstration in of_a_chat]


def _rendered(chat: Chat, renderer: Renderer) -> Iterator[tuple[str, str]]:
    """Each reply's prompt. Then the chat up to its end, or with no template the reply alone."""
    origin, asked = chat.origin, chat.last_question(chat.replies()[0])
    for at in chat.replies():
        before, reply = chat.question(at, asked), Turn(*renderer.literal(chat.turns[at], origin))
        if not renderer.data.as_written and renderer.tokenizer.ends_with_marked_stop(reply.content):
            raise InputError(
                f"{origin} has a reply that ends with the model's stop token, which would be "
                "learnt as plain text. Remove it, or set Data.control_tokens = True."
            )
        prompt = renderer.text(before)
        if renderer.has_template:
            whole = renderer.text(chat.question(at + 1, asked), finished=True)
            yield prompt, _checked(prompt, whole, reply, origin)
        else:
            yield prompt, renderer.dialogue(before).as_shown([reply])[0].content


def _checked(prompt: str, whole: str, reply: Turn, origin: str) -> str:
    """Refuses a reply that the template does not write as the model would have generated it."""
    inline = reply.content.rpartition("</think>")[0].strip().removeprefix("<think>")
    opened, reasoning = _OPEN_THINKING.search(prompt), (reply.reasoning or inline).strip()
    if opened and whole.startswith(start := prompt[: opened.start()]):
        written = whole.removeprefix(start)
        if "</think>" not in written:
            # DeepSeek-R1's opens the thinking in a prompt, and strips it from a finished reply.
            return f"{prompt}{reasoning}\n</think>\n\n{written.lstrip()}"
    if not whole.startswith(prompt):
        if reply.reasoning or "</think>" in reply.content:
            raise InputError(
                f"{origin} has a reply with reasoning, but the chat template closes the thinking "
                'before the reply. Set Data.chat_template_kwargs = {"enable_thinking": True}, or '
                "remove the reasoning."
            )
        raise InputError(
            f"{origin}: the chat template writes this reply after another text than the prompt "
            "that asks for it, so the model could never generate it"
        )
    if reasoning not in whole.removeprefix(prompt):
        raise InputError(
            f"{origin} has a reply with reasoning, which the model's chat template leaves out. To "
            "learn it, put it into the reply's content with no <think> tags. Otherwise remove it, "
            "or add its field to Data.ignore_columns."
        )
    return whole


def _up_to_its_stop(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """The first stop token that no text follows ends a reply. One is added if there is none."""
    for at, token in enumerate(tokens):
        if token in tokenizer.stop_ids and not tokenizer.decode_reply(tokens[at:]).strip():
            return tokens[: at + 1]
    return [*tokens, tokenizer.stop_ids[0]]
