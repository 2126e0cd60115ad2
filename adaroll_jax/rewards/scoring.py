"""From a run's rewards to scores: their weighted sum, and success for the allocator."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from adaroll_jax.base.errors import InputError, check_name
from adaroll_jax.data.question import Question
from adaroll_jax.data.settings import Data
from adaroll_jax.episodes.environment import ENVIRONMENT
from adaroll_jax.episodes.rules import Rules
from adaroll_jax.rewards.calls import Calls
from adaroll_jax.rewards.function import FunctionReward
from adaroll_jax.rewards.maths import MathsGrader, grade
from adaroll_jax.rewards.protocol import Grade, Pending, Reply, Reward, TrainerState
from adaroll_jax.rewards.signature import Signature

FULL_SCORE = 1 - 1e-6  # ten tenths add up to less than 1


class Scores(NamedTuple):
    """The scores of N rollouts. `reward` and `success` are NaN for one that is ungraded."""

    reward: np.ndarray  # [N], the weighted sum
    success: np.ndarray  # [N], 0 or 1
    timed_out: np.ndarray  # [N]
    parts: dict[str, np.ndarray]  # each reward's own values [N], NaN where it gave none

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        reward, success, timed_out = (np.concatenate([x[i] for x in batches]) for i in range(3))
        parts = {k: np.concatenate([x.parts[k] for x in batches]) for k in batches[0].parts}
        return cls(reward, success, timed_out, parts)


def success_of(values: Any) -> np.ndarray:
    """1 where a reward reaches 1, NaN where it gave no value, and otherwise 0."""
    return np.where(np.isnan(values), np.nan, np.asarray(values) >= FULL_SCORE)


class Rewards:
    """Named reward functions with their weights. Leaving it as a context ends their workers.

    With `rules`, what is scored is an episode, and the environment's own reward comes first.
    """

    def __init__(
        self,
        functions: Mapping[str, Any],
        settings: Data,
        calls: Calls | None = None,
        rules: Rules | None = None,
    ) -> None:
        self.functions, self.lag = functions, settings.reward_lag
        self._calls, self._maths = calls or Calls(settings.reward_workers), MathsGrader(settings)
        self.by_name: dict[str, Reward] = {}
        self.environment = rules.environment if rules else None
        if self.environment:
            if ENVIRONMENT in functions:
                raise InputError(f"{ENVIRONMENT!r} names the environment's own reward")
            self.by_name[ENVIRONMENT] = self.environment

        self.signatures: list[Signature] = []  # of the user's functions
        for name, function in functions.items():
            self.by_name[name] = self._maths
            if function is not grade:
                signature = Signature(name, function, settings, has_turns=bool(rules))
                self.signatures.append(signature)
                self.by_name[name] = FunctionReward(function, signature, settings, self._calls)
        self.has_maths_grader = len(self.signatures) < len(functions)
        self.reads_rows = bool(self.signatures or self.environment)  # a user's code does

        for name in settings.reward_weights:
            check_name("a name in reward_weights", name, self.by_name)
        self._weights = np.array([settings.reward_weights.get(x, 1.0) for x in self.by_name])
        self.success = settings.success or next(iter(self.by_name))
        check_name("success", self.success, self.by_name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._calls.close()
        self._maths.workers.close()

    def why_answers_are_needed(self, columns: Container[str], *, from_file: bool) -> str:
        """A sentence that says which reward is given each row's final answer; empty if none is."""
        if self.has_maths_grader:
            return "The maths grader needs an answer in each row."
        for signature in self.signatures:
            if parameter := signature.answer_parameter(columns, from_file=from_file):
                return (
                    f"The reward {signature.name!r} takes {parameter!r}, so each row needs that "
                    "column or an answer."
                )
        return ""

    def check_rows(self, questions: Sequence[Question]) -> None:
        for signature in self.signatures:
            signature.check_rows(questions)

    def scores(self, grades: Sequence[Sequence[Grade]]) -> Scores:
        """From each rollout's grades, in the order of the rewards.

        A reward that gave None is left out of the sum. The rollout is ungraded if all did, or if
        one was given up, or if success is unknown. But to TRL, None means that a function does
        not apply to a row, so under one of its functions such a rollout is graded and not passed.
        """
        values, timed_out = np.array(grades, float).reshape(-1, len(self.by_name), 2).T
        parts, missing = dict(zip(self.by_name, values, strict=True)), np.isnan(values)
        success = success_of(parts[self.success])
        ungraded = missing.all(axis=0) | (missing & (timed_out > 0)).any(axis=0)
        if not self.by_name[self.success].takes_batches:
            ungraded |= np.isnan(success)
        total = np.nansum(self._weights[:, None] * values, axis=0)
        reward, success = np.where(ungraded, np.nan, [total, np.nan_to_num(success)])
        return Scores(reward, success, timed_out.any(axis=0), parts)


class Scoresheet:
    """Rollouts are known by an index. A reward that takes batches is called as late as can be."""

    def __init__(self, rewards: Rewards, state: TrainerState) -> None:
        self._rewards, self._state = rewards, state
        self._replies: dict[int, Reply] = {}
        self._pending: dict[str, dict[int, Pending]] = {name: {} for name in rewards.by_name}

    def add(self, replies: Mapping[int, Reply]) -> None:
        self._replies |= replies
        single = [name for name, x in self._rewards.by_name.items() if not x.takes_batches]
        self._start(single, list(replies))

    def needs_algebra(self, index: int) -> bool:
        pending = self._pending[self._rewards.success].get(index)
        return pending is not None and pending.needs_algebra

    def successes(self, indices: Sequence[int]) -> list[float]:
        """Waits for the reward that decides success, and for no other."""
        name = self._rewards.success
        self._start([name], indices)
        grades = [self._pending[name][i].wait() for i in indices]
        # As in `Rewards.scores`, a None from one of TRL's is a failure if another reward may count.
        fails = self._rewards.by_name[name].takes_batches and len(self._pending) > 1
        values = [np.nan_to_num(x) if fails and not late else x for x, late in grades]
        return success_of(values).tolist()

    def grades(self, indices: Sequence[int]) -> list[list[Grade]]:
        """Waits for every reward."""
        self._start(list(self._pending), indices)
        return [[pending[i].wait() for pending in self._pending.values()] for i in indices]

    def _start(self, names: list[str], indices: Sequence[int]) -> None:
        """Those that run in threads go first, so that they run beside the rest."""
        rewards = self._rewards.by_name
        for name in sorted(names, key=lambda name: rewards[name].blocks):
            if new := [index for index in indices if index not in self._pending[name]]:
                started = rewards[name].start([self._replies[i] for i in new], self._state)
                self._pending[name] |= zip(new, started, strict=True)
