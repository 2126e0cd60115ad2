"""What every reward is given, and what it gives back."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from adaroll_jax.data.rollout import Rollout

ENVIRONMENT, AGENT = "environment", "agent"  # the names of their rewards
# The value of a rollout that did not earn one, by hanging or stalling. It becomes the worst.
FORFEIT = -math.inf


class Grade(NamedTuple):
    """One reward's value for one reply."""

    value: float  # NaN if it gave none, or FORFEIT
    timed_out: bool = False
    success: float = math.nan  # if an environment gave that apart from the value

    @property
    def verdict(self) -> float:
        """What has to reach 1 for a success."""
        return self.value if math.isnan(self.success) else self.success


class Pending(NamedTuple):
    """A grade that may still be being worked out."""

    wait: Callable[[], Grade]
    # The allocator then hears of it only after the next decode, even if it is ready sooner.
    needs_algebra: bool = False


def ready(grade: Grade) -> Pending:
    return Pending(lambda: grade)


class TrainerState(NamedTuple):
    """How far the run is, under the names that TRL's reward functions read."""

    global_step: int = 0  # the steps that have been finished
    max_steps: int = 1


class Reward(Protocol):
    """The maths grader, a user's function or an environment."""

    takes_batches: bool  # if so, it is given as many replies at once as can be
    blocks: bool  # whether `start` itself does the work

    def start(self, rollouts: Sequence[Rollout], state: TrainerState) -> list[Pending]: ...


class EnvironmentReward(Reward, Protocol):
    """An environment, which also writes each row's prompt."""

    has_reward: bool

    def prompt_for(self, row: Mapping[str, Any], origin: str) -> Any: ...
