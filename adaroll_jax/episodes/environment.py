"""A user's environment, held to its contract, and the reward that ends its episodes."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.data.question import Question
from adaroll_jax.rewards.function import LARGEST_REWARD
from adaroll_jax.rewards.protocol import FORFEIT, Grade, Pending, Reply, TrainerState, ready
from adaroll_jax.rewards.signature import copied

ENVIRONMENT = "environment"  # the name of its reward


class Environment:
    """`make(row)` is one episode, with the methods `prompt()` and `step(reply)`."""

    takes_batches = blocks = False

    def __init__(self, make: Callable[[Any], Any]) -> None:
        if not callable(make):
            raise InputError(
                f"environment must be a class whose instances are episodes, not {make!r:.80}"
            )
        if inspect.iscoroutinefunction(getattr(make, "prompt", None)):
            raise InputError("The environment's prompt must not be async, though its step may be")
        self.make = make

    def prompt_for(self, row: Mapping[str, Any], origin: str) -> Any:
        return self._opened(row, origin)[1]

    def episode(self, question: Question) -> Any:
        """A new one, ready for its first step."""
        episode, prompt = self._opened(question.row or {}, question.origin)
        if prompt != question.prompt:
            raise InputError(
                f"The environment gave two different prompts for {question.origin}. A row's "
                "rollouts are compared with each other, so its prompt must follow from the row."
            )
        return episode

    def outcome(self, step: Callable[[], Any], origin: str) -> str | float:
        """What `step` returned: the next turn, or the reward."""
        try:
            value = step()
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise _failure(error, origin) from error
        if isinstance(value, str):
            return value
        value = value.item() if getattr(value, "shape", None) == () else value
        if not (isinstance(value, Real) and abs(float(value)) <= LARGEST_REWARD):
            raise InputError(
                "The environment's step must return the next turn as text, or the reward as a "
                f"finite number, and returned {value!r:.80} for {origin}"
            )
        return float(value)

    def start(self, replies: Sequence[Reply], state: TrainerState) -> list[Pending]:
        """As a `Reward`. The value is NaN only where a step passed its deadline."""
        values = (x.episode_reward for x in replies)
        return [ready(Grade(FORFEIT, True) if math.isnan(x) else Grade(x)) for x in values]

    def _opened(self, row: Mapping[str, Any], origin: str) -> tuple[Any, Any]:
        try:
            episode = self.make(copied(dict(row)))
            episode.step  # noqa: B018 (so that a missing method shows before any sampling)
            return episode, episode.prompt()
        except (Exception, SystemExit) as error:
            raise _failure(error, origin) from error


def _failure(error: BaseException, origin: str) -> InputError:
    return InputError(
        f"The environment raised {type(error).__name__} ({first_line(error)}) on {origin}"
    )
