"""A user's reward function, held to its contract."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.rewards.calls import Calls, Overdue
from adaroll_jax.rewards.protocol import FORFEIT, Grade, Pending, TrainerState, ready
from adaroll_jax.rewards.settings import RewardSettings
from adaroll_jax.rewards.signature import Signature

LARGEST_REWARD = 1e15  # its square must fit in float32
REWARD_SECONDS = 60.0
REPLIES_A_DEADLINE = 64  # a call on a larger batch gets more time


class FunctionReward:
    """A user's function as a `Reward`, under a deadline."""

    def __init__(
        self, function: Any, signature: Signature, settings: RewardSettings, calls: Calls
    ) -> None:
        self._name, self._function, self._calls = signature.name, function, calls
        self._seconds, self._signature = settings.reward_seconds or REWARD_SECONDS, signature
        self.takes_batches, self.blocks = signature.takes_batches, calls.blocks(function)

    def start(self, rollouts: Sequence[Rollout], state: TrainerState) -> list[Pending]:
        batches = [rollouts] if self.takes_batches else [[rollout] for rollout in rollouts]
        with self._calls.watching() if self.blocks else contextlib.nullcontext():
            return [pending for batch in batches for pending in self._call(batch, state)]

    def _call(self, rollouts: Sequence[Rollout], state: TrainerState) -> list[Pending]:
        leading, named = self._signature.arguments(rollouts, state)
        call = functools.partial(self._function, *leading, **named)
        seconds = self._seconds * math.ceil(len(rollouts) / REPLIES_A_DEADLINE)
        result = self._calls.start(call, self._function, seconds)
        grades = functools.cache(lambda: self._grades(result, rollouts))
        if self.blocks:
            return list(map(ready, grades()))
        return [
            Pending(functools.partial(lambda at: grades()[at], x)) for x in range(len(rollouts))
        ]

    def _grades(self, result: Callable[[], Any], rollouts: Sequence[Rollout]) -> list[Grade]:
        try:
            returned = result()
        except Overdue:
            return [Grade(FORFEIT, timed_out=True)] * len(rollouts)
        except (Exception, SystemExit) as error:
            remedy = "Return None for a response that cannot be graded."
            if "main thread" in str(error) or "threaded" in str(error):
                remedy = "Set Data.reward_workers = 0 to call it in the main thread."
            raise InputError(
                f"The reward {self._name!r} raised {type(error).__name__} ({first_line(error)}) "
                f"on {_described(rollouts)}. {remedy}"
            ) from error
        values = self._one_for_each(returned, rollouts) if self.takes_batches else [returned]
        return [Grade(self._number(*pair)) for pair in zip(values, rollouts, strict=True)]

    def _one_for_each(self, returned: Any, rollouts: Sequence[Rollout]) -> Sequence[Any]:
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        is_list = hasattr(values, "__len__") and not isinstance(values, str | bytes | Mapping | set)
        if not is_list or len(values) != len(rollouts):
            gave = f"{len(values)} values" if is_list else f"{returned!r:.80}"
            raise InputError(
                f"The reward {self._name!r} must return one value for each completion, and "
                f"returned {gave} for {_described(rollouts)}"
            )
        return values

    def _number(self, value: Any, rollout: Rollout) -> float:
        if getattr(value, "shape", None) == ():  # a scalar of NumPy, JAX or torch
            value = value.item()
        if value is None or (self.takes_batches and isinstance(value, float) and math.isnan(value)):
            return math.nan  # TRL takes NaN as None
        if not (isinstance(value, Real | Decimal) and -LARGEST_REWARD <= value <= LARGEST_REWARD):  # type: ignore[operator]
            raise InputError(
                f"The reward {self._name!r} must return None or one finite number, of a size up "
                f"to {LARGEST_REWARD:.0e}, and returned {value!r:.80} for {_described([rollout])}"
            )
        return float(value)


def _described(rollouts: Sequence[Rollout]) -> str:
    origin = rollouts[0].question.origin
    if len(rollouts) > 1:
        return f"a batch of {len(rollouts)} completions that starts with {origin}"
    return f"{origin}, whose response was {rollouts[0].answer[:80]!r}"
