"""From a run's rewards to scores: their weighted sum, and success for the allocator."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.question import Question
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.rewards.calls import Calls
from adaroll_jax.rewards.function import FunctionReward
from adaroll_jax.rewards.maths import MathsGrader, grade
from adaroll_jax.rewards.protocol import (
    AGENT,
    ENVIRONMENT,
    FORFEIT,
    EnvironmentReward,
    Grade,
    Pending,
    Reward,
    TrainerState,
    ready,
)
from adaroll_jax.rewards.returned import AgentReward
from adaroll_jax.rewards.settings import RewardSettings
from adaroll_jax.rewards.signature import Signature
from adaroll_solver.allocation.protocol import is_graded

FULL_SCORE = 1 - 1e-6  # ten tenths add up to less than 1


class Scores(NamedTuple):
    """The scores of N rollouts. `reward` and `success` are NaN for one that is ungraded.

    If no reward decides success, that is NaN for all.
    """

    reward: np.ndarray  # [N], the weighted sum
    success: np.ndarray  # [N], 0 or 1
    timed_out: np.ndarray  # [N]
    parts: dict[str, np.ndarray]  # each reward's own values [N], NaN where it gave none
    decided_by: str | None = None  # the reward that `success` comes from
    is_named: bool = False  # whether the user or the environment said so
    penalties: Sequence[str] = ()  # the rewards whose weight is negative
    is_maths: bool = False  # whether the maths grader decides
    failed: np.ndarray | None = None  # [N], the agents that did; None without an agent

    @property
    def tells_success(self) -> bool:
        """Whether `success` gives a pass rate. To avoid a penalty is not to pass."""
        if self.decided_by is None or self.decided_by in self.penalties:
            return False
        return self.is_named or tells_success(self.parts[self.decided_by])

    @property
    def is_graded(self) -> bool:
        """Whether success is only a guess at a reward that is more than pass or fail."""
        if self.decided_by is None or self.is_named or self.is_maths:
            return False
        return is_graded(
            self.parts[self.decided_by][~self.timed_out], self.success[~self.timed_out]
        )

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        reward, success, timed_out = (np.concatenate([x[i] for x in batches]) for i in range(3))
        parts = {k: np.concatenate([x.parts[k] for x in batches]) for k in batches[0].parts}
        joined = batches[0]._replace(
            reward=reward, success=success, timed_out=timed_out, parts=parts
        )
        if joined.failed is None:
            return joined
        # A failure pays no more than any rollout of any batch. If all fail, there is no figure.
        failed = np.concatenate([x.failed for x in batches])
        reward[failed] = np.nan if failed.all() else np.nanmin(reward)
        return joined._replace(failed=failed)


def success_of(values: Any) -> np.ndarray:
    """1 where a reward reaches 1, NaN where it gave no value, and otherwise 0."""
    return np.where(np.isnan(values), np.nan, np.asarray(values) >= FULL_SCORE)


def tells_success(values: np.ndarray) -> bool:
    """Whether reaching 1 divides a reward's values into failures and successes.

    It does not if they vary and yet all lie on one side, or if the successes differ by 1 or more
    among themselves, as a judge's marks do. Nor does one value between 0 and 1, which may be the
    most that the reward gives.
    """
    won, lost = values[values >= FULL_SCORE], values[values < FULL_SCORE]
    if len(won) and len(lost):
        return bool(np.ptp(won) < 1)
    return len({*won, *lost}) <= 1 and not (lost > 0).any()


class Rewards:
    """Named reward functions with their weights. `close` ends their workers.

    If a rollout `has_turns`, what is scored is an episode. An `environment` adds its own reward,
    and so may an agent. Those that `only_report` are not learnt from, so a row needs no answer.
    """

    def __init__(
        self,
        functions: Mapping[str, Any],
        settings: RewardSettings,
        calls: Calls | None = None,
        *,
        answer_column: str | None = None,
        has_turns: bool = False,
        environment: EnvironmentReward | None = None,
        has_agent: bool = False,
        grades_answers: bool = False,
        has_teacher: bool = False,
        only_report: bool = False,
    ) -> None:
        """With `grades_answers`, the maths grader grades any text that the agent returns."""
        self.has_agent, self.grades_answers = has_agent, grades_answers
        self.only_report = only_report
        self.functions, self.lag, self.environment = functions, settings.reward_lag, environment
        self._calls, self._maths = calls or Calls(settings.reward_workers), MathsGrader(settings)
        self.by_name: dict[str, Reward] = {}
        if self.environment and self.environment.has_reward:
            if ENVIRONMENT in functions:
                raise InputError(f"{ENVIRONMENT!r} names the environment's own reward")
            self.by_name[ENVIRONMENT] = self.environment

        if has_agent:
            if AGENT in functions:
                raise InputError(f"{AGENT!r} names the reward that the agent returns")
            grader = self._maths if grades_answers else None
            self.by_name[AGENT] = AgentReward(grader, only_report=has_teacher)

        self.signatures: list[Signature] = []  # of the user's functions
        for name, function in functions.items():
            self.by_name[name] = self._maths
            if function is not grade:
                signature = Signature(name, function, answer_column, has_turns, bool(environment))
                self.signatures.append(signature)
                self.by_name[name] = FunctionReward(function, signature, settings, self._calls)
        self.reads_environments = any(x.takes_environments for x in self.signatures)
        self.has_maths_grader = len(self.signatures) < len(functions)
        self.reads_rows = bool(self.signatures or self.environment or has_agent)

        assert isinstance(settings.reward_weights, dict), "make_rewards names those of a list"
        self.weights = {name: settings.reward_weights.get(name, 1.0) for name in self.by_name}
        self.penalties = sorted(name for name, weight in self.weights.items() if weight < 0)
        self._is_named = settings.success is not None
        self.success = settings.success or self._evident_success()
        # Only a rollout shows whether its agent returns a reward, which then decides in its place.
        self.may_defer = has_agent and self.success not in (None, AGENT) and not self._is_named

    def _evident_success(self) -> str | None:
        """The environment's reward, or the maths grader, or the only one. A penalty comes last."""
        evident = [name for name, x in self.by_name.items() if x is self.environment]
        evident += sorted(name for name, x in self.by_name.items() if x is self._maths)
        others = self.functions if self.has_agent and self.functions else self.by_name
        evident += others if len(others) == 1 else []
        return min(evident, key=lambda name: name in self.penalties, default=None)

    def close(self) -> None:
        self._calls.close()
        self._maths.workers.close()

    def why_answers_are_needed(self, columns: Container[str], *, from_file: bool) -> str:
        """A sentence that says which reward is given each row's final answer; empty if none is."""
        if self.only_report:
            return ""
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
        if isinstance(returned := self.by_name.get(AGENT), AgentReward):
            returned.has_answers |= any(question.answer for question in questions)

    def successes(self, grades: Sequence[Grade]) -> np.ndarray:
        """From the grades of the reward that decides: 1, 0, or NaN where it gave no value.

        A penalty that reaches 1 is a failure, so that no allocator seeks it out.
        """
        verdicts = np.array([x.verdict for x in grades], float)
        reached = success_of(verdicts)
        if self.success in self.penalties:
            return np.where(verdicts == FORFEIT, 0, 1 - reached)
        return reached

    def scores(self, grades: Sequence[Sequence[Grade]]) -> Scores:
        """From each rollout's grades, in the order of the rewards.

        A reward that gave None is left out of the sum. The rollout is ungraded if all did, or if
        the one that decides success did. But to TRL, None means that a function does not apply to
        a row, so under one of its functions such a rollout is graded and not passed.
        """
        shape = (len(grades), len(self.by_name), len(Grade._fields))
        values, timed_out, said = np.array(grades, float).reshape(shape).T
        given = dict(zip(self.by_name, values, strict=True))
        parts = {name: _with_forfeits_paid(x, self.weights[name]) for name, x in given.items()}
        # In the order of the names, so that not even the rounding depends on how they were listed.
        weighted = [self.weights[name] * parts[name] for name in sorted(parts)]
        total = np.nansum([np.zeros(len(grades)), *weighted], axis=0)
        ungraded, success = np.isnan(values).all(axis=0), np.full(len(total), np.nan)
        is_named = self._is_named
        if self.success:
            at = list(self.by_name).index(self.success)
            success = np.nan_to_num(self.successes([Grade(*x[at]) for x in grades]))
            is_named |= not np.isnan(said[at]).all()
            if not self.by_name[self.success].takes_batches:
                ungraded |= np.isnan(given[self.success])
        decided_by = self.success
        if self.may_defer:
            own = success_of([Grade(*x[0]).verdict for x in grades])
            success, ungraded = np.where(np.isnan(own), success, own), ungraded & np.isnan(own)
            decided_by = self.success if np.isnan(own).any() else AGENT
        reward, success = np.where(ungraded, np.nan, [total, success])
        late = timed_out.any(axis=0)
        is_maths = self.by_name.get(decided_by or "") is self._maths
        failed = ((values == FORFEIT).all(axis=0) & ~late) if self.has_agent else None
        return Scores(
            reward, success, late, parts, decided_by, is_named, self.penalties, is_maths, failed
        )


def _with_forfeits_paid(values: np.ndarray, weight: float) -> np.ndarray:
    """Each gets the batch's worst value, or 0 if that is worse, so no wrong answer pays less."""
    earned = values[np.isfinite(values)]
    worst = earned.max(initial=0) if weight < 0 else earned.min(initial=0)
    return np.where(values == FORFEIT, worst, values)


class Scoresheet:
    """Rollouts are known by an index. A reward that takes batches is called as late as can be."""

    def __init__(self, rewards: Rewards, state: TrainerState) -> None:
        self._rewards, self._state = rewards, state
        self._rollouts: dict[int, Rollout] = {}
        self._pending: dict[str, dict[int, Pending]] = {name: {} for name in rewards.by_name}

    def add(self, rollouts: Mapping[int, Rollout]) -> None:
        self._rollouts |= rollouts
        failed = [index for index, rollout in rollouts.items() if rollout.failure]
        for pending in self._pending.values():
            pending |= dict.fromkeys(failed, ready(Grade(FORFEIT)))
        single = [name for name, x in self._rewards.by_name.items() if not x.takes_batches]
        self._start(single, list(rollouts))

    def needs_algebra(self, index: int) -> bool:
        pending = self._pending.get(self._rewards.success or "", {}).get(index)
        return pending is not None and pending.needs_algebra

    def successes(self, indices: Sequence[int]) -> list[float]:
        """Waits for the reward that decides success, and for no other."""
        if (name := self._rewards.success) is None:
            return [np.nan] * len(indices)
        self._start([name], indices)
        successes = self._rewards.successes([self._pending[name][i].wait() for i in indices])
        # As in `Rewards.scores`, a None from one of TRL's is a failure if another reward may count.
        fails = self._rewards.by_name[name].takes_batches and len(self._pending) > 1
        successes = np.nan_to_num(successes) if fails else successes
        if self._rewards.may_defer:
            own = success_of([self._pending[AGENT][i].wait().verdict for i in indices])
            successes = np.where(np.isnan(own), successes, own)
        return successes.tolist()

    def grades(self, indices: Sequence[int]) -> list[list[Grade]]:
        """Waits for every reward."""
        self._start(list(self._pending), indices)
        return [[pending[i].wait() for pending in self._pending.values()] for i in indices]

    def _start(self, names: list[str], indices: Sequence[int]) -> None:
        """Those that run in threads go first, so that they run beside the rest."""
        rewards = self._rewards.by_name
        for name in sorted(names, key=lambda name: rewards[name].blocks):
            if new := [index for index in indices if index not in self._pending[name]]:
                started = rewards[name].start([self._rollouts[i] for i in new], self._state)
                self._pending[name] |= zip(new, started, strict=True)
