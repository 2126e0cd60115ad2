"""Episodes of several turns, as an engine around the engine. The scheduler sees whole episodes.

A reply's tools start at once, and other rollouts decode meanwhile. Its answer is collected at a
point that depends only on how many episodes are waiting, so a run never depends on timing. One
process works out each group's answers, and tells the others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import jax
import numpy as np

from adaroll_jax.base import hosts
from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.episodes.dialogue import Dialogue
from adaroll_jax.episodes.rules import Answer, Episode, Rules
from adaroll_jax.model.chat import Turn
from adaroll_jax.sampling.engine import Engine, Extendable, Extension, Finished, History, Request
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.sampling.stop_strings import StopStrings


@dataclass
class TurnEngine:
    """The `Engine` whose rollouts are episodes of up to `width` tokens after their prompts."""

    inner: Engine
    rules: Rules
    dialogue: Dialogue
    stops: StopStrings
    settings: Sampling
    width: int

    def __post_init__(self) -> None:
        self.capacity = self.inner.capacity

    def open(self, request: Request, timed: Stopwatch) -> "Turns":
        return Turns(self, request, timed)


@dataclass
class _Progress:
    """An episode so far."""

    episode: Episode
    opened: bool  # whether the current reply began inside thinking
    replies: list[Finished] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    given: list[bool] = field(default_factory=list)
    transcript: list[Turn] = field(default_factory=list)
    events: list[str] = field(default_factory=list)
    answer: Callable[[], Answer] | None = None  # on the process that works it out

    def add_reply(self, reply: Finished, turn: Turn) -> None:
        self.replies.append(reply)
        self.tokens += reply.tokens[: reply.length].tolist()
        self.logprobs += reply.logprobs[: reply.length].tolist()
        self.given += [False] * reply.length
        self.transcript.append(turn)

    def add_answer(self, turns: list[Turn], tokens: list[int]) -> None:
        self.tokens += tokens
        self.logprobs += [0.0] * len(tokens)
        self.given += [True] * len(tokens)
        self.transcript += turns

    def finished(
        self, width: int, reward: float, *, unfinished: bool, success: float = math.nan
    ) -> Finished:
        def padded(values: list, dtype: type) -> np.ndarray:
            return np.pad(np.array(values, dtype), (0, width - len(values)))

        def spread(*routes: np.ndarray) -> np.ndarray:
            whole, pairs = np.zeros(width, np.int32), zip(routes, self.replies, strict=True)
            own = np.concatenate([x[: reply.length] for x, reply in pairs])
            whole[np.flatnonzero(np.logical_not(self.given))] = own
            return whole

        return self.replies[-1]._replace(
            routes=jax.tree.map(spread, *(reply.routes for reply in self.replies)),
            tokens=padded(self.tokens, np.int32),
            logprobs=padded(self.logprobs, np.float32),
            length=len(self.tokens),
            stopped=all(reply.stopped for reply in self.replies),
            history=History(
                max(reply.length for reply in self.replies),
                padded(self.given, bool),
                self.transcript,
                reward,
                self.events,
                unfinished,
                (self.replies[-1].stopped, self.opened),
                success,
                self.episode.own,
            ),
        )


class Turns:
    """One batch's episodes."""

    def __init__(self, engine: TurnEngine, request: Request, timed: Stopwatch) -> None:
        self._engine, self._tally, self._timed = engine, request.tally, timed
        self._questions, request = request.questions, request._replace(episode_tokens=engine.width)
        self._slots = cast(Extendable, engine.inner.open(request, timed))
        self._held: dict[tuple[int, int], _Progress] = {}
        self._waiting: list[_Progress] = []
        self.slot_steps = 0

    def __len__(self) -> int:
        return len(self._held)

    def start(self, rollouts: list[tuple[int, int]]) -> None:
        engine = self._engine
        for group, number in rollouts:
            question = self._questions[self._tally.questions[group]]
            episode = Episode(engine.rules, engine.dialogue.call_format, question)
            self._held[group, number] = _Progress(episode, question.opens_thinking)
        self._slots.start(rollouts)

    def advance(self) -> list[Finished]:
        due, ended = self._waiting[:], []
        if len(due) < len(self._held):
            ended = list(filter(None, map(self._hear, self._slots.advance())))
            self.slot_steps = self._slots.slot_steps
        staying = len(self._held) - len(ended)
        if due and len(self._waiting) >= self._engine.settings.waiting_share * staying:
            self._waiting = self._waiting[len(due) :]  # the newest get a decode call's time too
            ended += self._go_on(due)
        self._slots.release(ended)
        for group, number, *_ in ended:
            episode = self._held.pop((group, number)).episode
            if not self._engine.rules.shows_environments:
                episode.close()
        return ended

    def _hear(self, reply: Finished) -> Finished | None:
        """The whole episode, if nothing answers this reply."""
        engine, progress = self._engine, self._held[reply.group, reply.number]
        text = engine.stops.text(reply.tokens[: reply.length].tolist(), progress.opened)
        turn, calls = progress.episode.read(text, progress.opened)
        progress.add_reply(reply, turn)
        if self._is_at_a_limit(progress) if calls else not engine.rules.environment:
            return progress.finished(
                engine.width, engine.rules.unfinished_reward, unfinished=bool(calls)
            )
        if reply.group % jax.process_count() == jax.process_index():
            progress.answer = progress.episode.answer(text, calls)
        self._waiting.append(progress)
        return None

    def _go_on(self, due: list[_Progress]) -> list[Finished]:
        """Extends each episode by its answer, and gives those that end instead."""
        with self._timed("tools"), self._engine.rules.calls.watching():
            shared = hosts.from_each(lambda: [x.answer and x.answer() for x in due])
        engine, ended, extensions = self._engine, [], []
        for progress, *answers in zip(due, *shared, strict=True):
            said, reward, events, success = next(filter(None, answers))
            progress.events += events
            turns, reply = [Turn(*turn) for turn in said], progress.replies[-1]
            if turns and not self._is_at_a_limit(progress):
                tokens = engine.dialogue.between(progress.tokens[-1], turns)
                if (room := engine.width - len(progress.tokens) - len(tokens)) > 0:
                    progress.add_answer(turns, tokens)
                    progress.opened = engine.dialogue.tokenizer.opens_thinking(tokens)
                    extensions.append(Extension(reply, tokens, room, progress.opened))
                    continue
            reward = engine.rules.unfinished_reward if turns else reward
            ended.append(
                progress.finished(engine.width, reward, unfinished=bool(turns), success=success)
            )
        if extensions:
            with self._timed("prefill"):
                self._slots.extend(extensions)
        return ended

    def _is_at_a_limit(self, progress: _Progress) -> bool:
        most_turns, width = self._engine.settings.max_turns, self._engine.width
        return len(progress.replies) >= most_turns or len(progress.tokens) >= width
