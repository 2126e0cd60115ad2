"""The seam between the scheduler, which decides what to sample, and the engine, which does it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.data.question import Question
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.chat import Turn
from adaroll_jax.model.network import Params
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import PromptSet
from adaroll_jax.sampling.settings import Sampling
from adaroll_solver import Tally

Limit = Callable[[int, int], int]  # (group, number) → the most tokens that the rollout may take


class Request(NamedTuple):
    """What one batch of rollouts is sampled from."""

    params: Params
    prompts: PromptSet
    key: jax.Array  # a token's randomness is addressed by (key, group, rollout, position)
    tally: Tally  # says which question each group asks; more groups may open at any time
    room: int  # the prompts whose keys and values are held at once
    limit: Limit | None = None  # for benchmarks, to give random weights realistic lengths
    questions: Sequence[Question] = ()  # of the prompts; a benchmark has none
    # Above 0, a rollout whose reply has ended keeps its slot, and may grow to so many tokens.
    episode_tokens: int = 0
    in_flight: int | None = None  # the most rollouts at once, if that is below the capacity
    distribution: TokenDistribution | None = None  # to draw from; an evaluation's may differ

    def slots(self, capacity: int) -> int:
        return min(capacity, self.in_flight or capacity)


class History(NamedTuple):
    """What an episode adds to a rollout."""

    longest_reply: int
    given: np.ndarray  # [T], the tokens of the other turns
    transcript: list[Turn]  # after the prompt
    reward: float  # the environment's
    events: list[str]  # what is counted of its tool calls
    unfinished: bool  # whether the limit on turns or on tokens ended it
    last_reply: tuple[bool, bool]  # whether it ended by itself, and whether it began in thinking
    success: float = math.nan  # if the environment gave that apart
    environment: Callable[[], Any] | None = None  # gives the user's episode, for a reward


class Finished(NamedTuple):
    """A rollout that has ended."""

    group: int
    number: int  # its index in its group
    tokens: np.ndarray  # [T], 0 beyond `length`
    logprobs: np.ndarray  # [T]
    length: int
    stopped: bool  # False if the limit on new tokens cut it off
    history: History | None = None
    routes: np.ndarray | None = None  # [T], the experts that were chosen, as `Pass.routes`


class Extension(NamedTuple):
    """The other turns that follow a rollout's reply, and the limit on its next."""

    reply: Finished
    tokens: list[int]
    limit: int
    opens_thinking: bool = False


class Decoding(Protocol):
    """An engine's work on one batch. Its length is the number of rollouts that are running."""

    slot_steps: int  # slots × decode steps so far

    def __len__(self) -> int: ...

    def start(self, rollouts: list[tuple[int, int]]) -> None:
        """Starts each (group, number), and computes any prompt that is not held."""

    def advance(self) -> list[Finished]:
        """Decodes a few tokens of every running rollout."""


class Extendable(Decoding, Protocol):
    """Under `Request.episode_tokens`, each finished reply must be extended or released."""

    def extend(self, extensions: list[Extension]) -> None:
        """Computes the new tokens after what each slot has cached, and starts its next reply."""

    def release(self, replies: list[Finished]) -> None: ...


@runtime_checkable
class Engine(Protocol):
    """Turns prompts into rollouts. A rollout must not depend on what runs beside it.

    Attributes:
        capacity: the most rollouts that run at once.
    """

    capacity: int

    def open(self, request: Request, timed: Stopwatch) -> Decoding:
        """Begins a batch, which is sampled from the weights `request.params`."""


EngineChoice = Engine | Callable[[BaseModel, Sampling], Engine]  # or what makes one
