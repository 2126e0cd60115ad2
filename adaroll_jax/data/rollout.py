"""A rollout: the one record that goes from the engine, through the rewards, to the update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from adaroll_jax.data.question import Question
from adaroll_jax.model.chat import Turn


class TokenSequence(NamedTuple):
    """A prompt, and the T tokens that followed it in one context. Nothing is padded."""

    prompt: Sequence[int]
    tokens: np.ndarray = np.zeros(0, np.int32)  # [T]
    mask: np.ndarray = np.zeros(0, bool)  # [T], the model's own; other turns lie between them
    logprobs: np.ndarray = np.zeros(0, np.float32)  # [T], as they were sampled, or else 0
    routes: np.ndarray | None = None  # [T], the experts that were chosen, if the engine says

    def all_tokens(self) -> list[int]:
        return [*self.prompt, *self.tokens.tolist()]

    def with_reply(
        self, tokens: ArrayLike, logprobs: ArrayLike | None = None, routes: ArrayLike | None = None
    ) -> Self:
        return self._followed_by(np.asarray(tokens, np.int32), True, logprobs, routes)

    def with_context(self, tokens: ArrayLike) -> Self:
        """With tokens that the model is given, such as a tool's result."""
        return self._followed_by(np.asarray(tokens, np.int32), False, None, None)

    def _followed_by(self, tokens: np.ndarray, is_own: bool, logprobs: Any, routes: Any) -> Self:
        def joined(earlier: np.ndarray, later: Any) -> np.ndarray:
            later = np.zeros(len(tokens), earlier.dtype) if later is None else later
            return np.concatenate([earlier, later], dtype=earlier.dtype)

        if self.routes is not None or routes is not None:
            routes = joined(0 * self.tokens if self.routes is None else self.routes, routes)
        mask = joined(self.mask, np.full(len(tokens), is_own))
        logprobs = joined(self.logprobs, logprobs)
        return type(self)(self.prompt, joined(self.tokens, tokens), mask, logprobs, routes)


@dataclass(eq=False)
class Rollout:
    """One attempt at a question. It has several sequences if its context was rewritten."""

    question: Question
    sequences: list[TokenSequence]
    group: int = 0  # numbered in order of opening
    number: int = 0  # its index in its group
    longest_reply: int = 0  # in tokens
    cut_off: bool = False  # whether the limit on new tokens ended any reply

    # Of its last reply.
    response: str = ""
    stopped: bool = True  # whether that ended by itself
    in_thinking: bool = False  # whether it began inside thinking

    # Of an episode.
    transcript: list[Turn] = field(default_factory=list)  # the turns after the prompt
    events: list[str] = field(default_factory=list)  # what the log counts, once for each time
    environment: Callable[[], Any] | None = None  # gives the user's instance, for a reward
    environment_reward: float = 0.0  # NaN if a step passed its deadline
    environment_success: float = math.nan  # if the environment gave that apart

    # Of an agent, which gives its own reward as an environment does. That is NaN if it gave none.
    calls: int | None = None  # that the model answered
    failure: str = ""  # the name under which the log counts it; every reward is then the lowest

    # Once it is scored. NaN stands for no value.
    reward: float = math.nan  # the weighted sum of `rewards`
    success: float = math.nan
    rewards: dict[str, float] = field(default_factory=dict)

    @property
    def answer(self) -> str:
        """What is graded. A call that a limit left unanswered is no answer."""
        is_a_call = self.calls is None and self.transcript and self.transcript[-1].more
        return "" if is_a_call else self.response

    @property
    def length(self) -> int:
        """The tokens that the model wrote, with its stop tokens."""
        return sum(int(np.count_nonzero(sequence.mask)) for sequence in self.sequences)


def stacked(rollouts: Sequence[Rollout], part: str, height: int = 0, width: int = 0) -> np.ndarray:
    """[N, T]: a part of each rollout's sequences, end to end, padded to at least that shape."""
    rows = [np.concatenate([getattr(x, part) for x in rollout.sequences]) for rollout in rollouts]
    return padded(rows, height, width)


def padded(rows: Sequence[Any], height: int = 0, width: int = 0, dtype: Any = None) -> np.ndarray:
    """The rows as one array of at least that shape, with zeros after and below them."""
    shape = (max(height, len(rows)), max(width, *map(len, rows), 0))
    table = np.zeros(shape, dtype or rows[0].dtype)
    for line, row in zip(table, rows, strict=False):
        line[: len(row)] = row
    return table
