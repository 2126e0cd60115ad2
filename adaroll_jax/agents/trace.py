"""One rollout's calls, and the sequences of tokens that they make."""

import zlib
from dataclasses import dataclass

import numpy as np

from adaroll_jax.agents.api import Reply, Request
from adaroll_jax.agents.prompter import WIDE_TOKEN, Chat, Prompter
from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.model.chat import Turn


@dataclass(eq=False)
class Exchange:
    """A call, and its reply once the agent has it."""

    chat: Chat
    prompt: list[int]
    address: int  # of its randomness
    known_turns: int  # those of its turns that an earlier exchange had, its reply included
    parent: "Exchange | None"  # whose tokens its prompt goes on from
    reply: Reply | None = None

    @property
    def context(self) -> list[int]:
        """The tokens between its parent's reply and its own."""
        earlier = self.parent and self.parent.reply
        return self.prompt[len(earlier.prompt) + len(earlier.tokens) :] if earlier else []

    @property
    def depth(self) -> int:
        """Its prompt's tokens after that of its sequence."""
        first = self
        while first.parent:
            first = first.parent
        return len(self.prompt) - len(first.prompt)

    def is_continued_by(self, turns: list[Turn]) -> bool:
        """Whether they are its messages, then its reply, and then more."""
        count = len(self.chat.turns)
        if not self.reply or len(turns) <= count + 1 or turns[count].role != "assistant":
            return False
        said = (self.reply.message.content.strip(), [x[:2] for x in self.reply.message.calls])
        echoes = _gist(turns[count])[1:] == said
        return echoes and list(map(_gist, turns[:count])) == list(map(_gist, self.chat.turns))

    def is_shown_in(self, chat: Chat) -> bool:
        """Whether a server that renders `chat` afresh would show the model all that it saw here."""
        assert self.reply
        message, rest = self.reply.message, chat.text[len(self.chat.text) :]
        if not (message.is_whole and chat.setup == self.chat.setup):
            return False
        said = [message.content.strip()]
        said += [] if message.reasoning is None else [message.reasoning.strip(), "</think>"]
        rest = chat.dialogue.tokenizer.without_marks(rest)
        return chat.text.startswith(self.chat.text) and all(x in rest for x in said)


class Trace:
    """Neither a call's tokens nor its randomness depends on the order in which calls arrive."""

    def __init__(self, prompter: Prompter, context: int, own_stops: tuple[str, ...]) -> None:
        self._prompter, self._context, self._own_stops = prompter, context, own_stops
        self.exchanges: list[Exchange] = []

    def exchange_for(self, request: Request) -> Exchange:
        """Whoever accepts it adds it to `exchanges`."""
        chat, known, parent = self._prompter.chat(request, self._own_stops), 0, None
        if earlier := [x for x in self.exchanges if x.is_continued_by(chat.turns)]:
            latest = max(earlier, key=_place)
            known, parent = len(latest.chat.turns) + 1, latest if latest.is_shown_in(chat) else None
        if len(chat.text) > WIDE_TOKEN * self._context:  # so it need not be encoded whole
            parent = None
        reply, later = parent and parent.reply, chat.turns[known:]
        if reply and (between := self._prompter.following(chat, reply.tokens[-1], later)):
            prompt = [*reply.prompt, *reply.tokens, *between]
        else:
            prompt, parent = self._prompter.encode(chat, self._context), None

        limits = repr((request.most_tokens, request.stop, request.seed)).encode()
        address = zlib.crc32(np.array(prompt, "<i4").tobytes() + limits)
        while any(x.address == address for x in self.exchanges):  # the same call, made again
            address = (address + 1) % 2**32
        return Exchange(chat, prompt, address, known, parent)

    def sequences(self) -> list[TokenSequence]:
        """Each sampled token is in one. A second call to go on from a reply has it as a prompt."""
        answered = sorted((x for x in self.exchanges if x.reply), key=_place)
        heirs = {x.parent: x for x in reversed(answered) if x.parent}
        sequences = []
        for first in (x for x in answered if not x.parent or heirs[x.parent] is not x):
            sequence, exchange = TokenSequence(first.prompt), first
            while exchange.reply:
                reply = exchange.reply
                sequence = sequence.with_reply(reply.tokens, reply.logprobs, reply.routes)
                if exchange not in heirs:
                    break
                sequence = sequence.with_context((exchange := heirs[exchange]).context)
            sequences.append(sequence)
        return sequences

    def transcript(self) -> list[Turn]:
        """Each call's new messages and its reply, from the first reply on."""
        turns: list[Turn] = []
        for exchange in self.exchanges:
            if reply := exchange.reply:
                turns += exchange.chat.turns[exchange.known_turns :] if turns else []
                turns.append(
                    exchange.chat.dialogue.call_format.turn(reply.text, reply.message.calls)
                )
        return turns


def _place(exchange: Exchange) -> tuple[int, int]:
    return len(exchange.chat.turns), exchange.address


def _gist(turn: Turn) -> tuple[str, str, list[tuple[object, object]]]:
    """What stays the same when a client sends a message back."""
    calls = [(x["function"]["name"], x["function"]["arguments"]) for x in turn.calls]
    return turn.role, turn.content.strip(), calls
