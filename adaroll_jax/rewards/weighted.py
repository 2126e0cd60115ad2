"""A run's rewards: their weighted sum for the objective, and success for the allocator."""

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
from adaroll_jax.rewards.protocol import Grade, Reward
from adaroll_jax.rewards.signature import Signature

DEFAULT_WORKERS = 256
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

    `only_in_config` says that the one function is a config's `Data.reward = "module:function"`.
    With `tools` or an `environment`, what is scored is an episode that follows `rules`, and the
    environment's own reward comes first.
    """

    def __init__(
        self,
        functions: Mapping[str, Any],
        settings: Data,
        *,
        only_in_config: bool = False,
        tools: Sequence[Any] = (),
        environment: Any = None,
    ) -> None:
        self.functions, self.lag = functions, settings.reward_lag
        self.only_in_config = only_in_config
        self.calls = Calls(settings.reward_workers or DEFAULT_WORKERS)
        self._maths, self.rules = MathsGrader(settings), None
        self.by_name: dict[str, Reward] = {}
        if tools or environment is not None:
            self.rules = Rules(tools, environment, settings, self.calls)
        self.environment = self.rules.environment if self.rules else None
        if self.environment:
            if ENVIRONMENT in functions:
                raise InputError(f"{ENVIRONMENT!r} names the environment's own reward")
            self.by_name[ENVIRONMENT] = self.environment

        self.signatures: list[Signature] = []  # of the user's functions
        for name, function in functions.items():
            self.by_name[name] = self._maths
            if function is not grade:
                kind = {"only_in_config": only_in_config, "has_turns": bool(self.rules)}
                self.signatures.append(signature := Signature(name, function, settings, **kind))
                self.by_name[name] = FunctionReward(function, signature, settings, self.calls)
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
        self.calls.close()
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
