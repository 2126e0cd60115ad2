"""A solved allocation policy."""

import heapq
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from adaroll_solver import expectation
from adaroll_solver.priorities import Priorities
from adaroll_solver.problem import Problem, whole_number


class Policy:
    """Says which question gets the next rollout. `solve_policy` makes one.

    Attributes:
        batch_size, budget, min_group, max_group: the limits in force.
        upper_bound: no policy within those limits has a higher expected utility.
        uniform_value: the expected utility of plain GRPO's equal groups.
        exact: whether the policy is proven optimal.
    """

    def __init__(self, problem: Problem, index: np.ndarray, upper_bound: float) -> None:
        self._problem = problem
        self._priority = Priorities(problem, index)
        self.batch_size, self.budget = problem.batch_size, problem.budget
        self.min_group, self.max_group = problem.min_group, problem.max_group
        self.uniform_value = expectation.uniform_value(problem)
        self.exact = problem.leaves_no_choice
        self.upper_bound = self.uniform_value if self.exact else upper_bound

    def __repr__(self) -> str:
        return (
            f"Policy({self.budget} rollouts for {self.batch_size} questions, groups of "
            f"{self.min_group} to {self.max_group}: value {self.value:.4g} ± "
            f"{self.value_error:.2g}, uniform {self.uniform_value:.4g}, "
            f"upper bound {self.upper_bound:.4g})"
        )

    @property
    def value(self) -> float:
        """The expected utility under the prior, deciding one rollout at a time."""
        return self._estimate[0]

    @property
    def value_error(self) -> float:
        """The standard error of `value`; 0.0 where that is computed and not simulated."""
        return self._estimate[1]

    @cached_property
    def _estimate(self) -> tuple[float, float]:
        if self._problem.leaves_no_choice:
            return self.uniform_value, 0.0
        return expectation.simulated_value(self._problem, self._priority.settled)

    def choose(
        self,
        successes: ArrayLike,
        failures: ArrayLike,
        pending: ArrayLike | None = None,
        count: int = 1,
    ) -> np.ndarray:
        """The questions that get the next `count` rollouts; fewer only if the budget runs out.

        The arguments are integer arrays [B], and `pending` counts rollouts in flight. What is
        owed of `min_group` comes first. Ties go to the smaller group, then the earlier question.
        """
        count = whole_number("count", count, 0)
        wins, losses = self._counts("successes", successes), self._counts("failures", failures)
        graded = wins + losses
        sizes = graded if pending is None else graded + self._counts("pending", pending)
        if sizes.max() > self.max_group or sizes.sum() > self.budget:
            raise ValueError(
                f"successes + failures + pending must be at most max_group = {self.max_group} a "
                f"question and budget = {self.budget} in all, not {sizes.max()} and {sizes.sum()}"
            )
        s, f = wins.tolist(), losses.tolist()

        def claim(question: int, size: int) -> tuple[float, int, int]:
            in_flight = size - s[question] - f[question]
            return -self._priority(s[question], f[question], in_flight), size, question

        claims = [claim(j, size) for j, size in enumerate(sizes.tolist()) if size < self.max_group]
        heapq.heapify(claims)
        chosen = []
        for _ in range(min(count, self.budget - sizes.sum())):
            _, size, question = heapq.heappop(claims)
            chosen.append(question)
            if size + 1 < self.max_group:
                heapq.heappush(claims, claim(question, size + 1))
        return np.array(chosen, dtype=np.int64)

    def replay(self, outcomes: Sequence[Sequence[float]] | np.ndarray) -> np.ndarray:
        """The group sizes [B] reached if question j's k-th rollout earns `outcomes[j][k]`."""
        if len(outcomes) != self.batch_size:
            raise ValueError(f"outcomes must have {self.batch_size} rows, not {len(outcomes)}")
        successes, failures = np.zeros((2, self.batch_size), np.int64)
        for _ in range(self.budget):
            j = int(self.choose(successes, failures)[0])
            k = int(successes[j] + failures[j])
            if k >= len(outcomes[j]) or outcomes[j][k] not in (0, 1):
                raise ValueError(
                    f"outcomes[{j}][{k}] must be 0 or 1: the policy asks for that rollout, and "
                    f"may ask for up to {self.max_group} a question"
                )
            (successes if outcomes[j][k] else failures)[j] += 1
        return successes + failures

    def _counts(self, name: str, values: ArrayLike) -> np.ndarray:
        counts = np.asarray(values)
        if counts.shape != (self.batch_size,):
            raise ValueError(f"{name} must have shape ({self.batch_size},), not {counts.shape}")
        if counts.dtype.kind not in "biuf" or not np.isin(counts, range(self.max_group + 1)).all():
            raise ValueError(
                f"{name} must hold whole numbers from 0 to max_group = {self.max_group}, "
                f"not {np.array2string(counts, threshold=16)}"
            )
        return counts.astype(np.int64)
