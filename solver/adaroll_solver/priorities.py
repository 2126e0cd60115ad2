"""The table that a policy reads: a question's claim on the next rollout."""

import numpy as np

from adaroll_solver.problem import Problem


class Priorities:
    """priority(s, f, k): the mean index over the outcomes that k pending rollouts may have.

    Defined for s + f + k < max_group, and infinite while min_group is owed.
    """

    def __init__(self, problem: Problem, index: np.ndarray) -> None:
        layer = index[:-1, :-1]
        self._by_pending: list[np.ndarray] = []  # entry k is [M − k, M − k], by (s, f)
        for pending in range(problem.max_group):
            owed = np.indices(layer.shape).sum(axis=0) + pending < problem.min_group
            # Rounding to float32 turns indices that differ by float64 noise into ties.
            self._by_pending.append(np.where(owed, np.inf, layer).astype(np.float32))
            p = problem.chance[: len(layer) - 1, : len(layer) - 1]
            layer = p * layer[1:, :-1] + (1 - p) * layer[:-1, 1:]

    def __call__(self, successes: int, failures: int, pending: int) -> float:
        return self._by_pending[pending].item(successes, failures)

    @property
    def settled(self) -> np.ndarray:
        """[M, M]: the priorities with nothing in flight."""
        return self._by_pending[0]
