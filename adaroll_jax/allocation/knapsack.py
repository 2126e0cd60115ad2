"""Knapsack RL: group sizes are fixed before sampling, from each question's last pass rate."""

from typing import TYPE_CHECKING

import numpy as np

from adaroll_jax.allocation.protocol import AllocatorState, Tally
from adaroll_jax.allocation.uniform import fill_evenly

if TYPE_CHECKING:
    from adaroll_jax.config.allocation import Allocation

SURE_ENOUGH = 0.9  # the chance of a gradient past which spare rollouts go to unsolved questions


def knapsack_sizes(rates: np.ndarray, budget: int, least: int, most: int) -> np.ndarray:
    """Maximises Σ (1 − pⁿ − (1 − p)ⁿ)·p(1 − p)²: the chance of a gradient, times its worth.

    That gives a question with p = 0 nothing. So if there are any, the others stop once they are
    sure enough of a gradient, and the unsolved share what is left.
    """
    p, n = rates[:, None], np.arange(least, most)
    # What rollout n + 1 adds. It falls with n, so taking the largest gains is optimal.
    gain = (p**n * (1 - p) + (1 - p) ** n * p) * p * (1 - p) ** 2
    wanted = (gain > 0) & ((np.maximum(p, 1 - p) ** n > 1 - SURE_ENOUGH) | (rates > 0).all())
    rank = np.where(wanted, 0, np.where(p == 0, 1, 2))
    order = np.lexsort([x.ravel() for x in np.broadcast_arrays(n, -gain, rank)])
    taken = order[: budget - least * len(rates)] // max(len(n), 1)
    return least + np.bincount(taken, minlength=len(rates))


class Knapsack:
    def __init__(self, settings: "Allocation") -> None:
        self._settings = settings
        self.max_in_flight = settings.budget

    def init(self, num_questions: int) -> AllocatorState:
        return {"pass_rates": np.full(num_questions, -1.0)}  # −1 until its first visit

    def choose(
        self, state: AllocatorState, questions: np.ndarray, tally: Tally, count: int
    ) -> np.ndarray:
        settings, rates = self._settings, state["pass_rates"][questions]
        sizes, seen = np.full(len(questions), settings.group_size), rates >= 0
        sizes[seen] = knapsack_sizes(
            rates[seen], sizes[seen].sum(), settings.min_group, settings.largest_group
        )
        return fill_evenly(tally, count, group_size=sizes)

    def update(self, state: AllocatorState, questions: np.ndarray, tally: Tally) -> AllocatorState:
        rates, graded = state["pass_rates"].copy(), tally.successes + tally.failures
        rates[questions[graded > 0]] = tally.successes[graded > 0] / graded[graded > 0]
        return {"pass_rates": rates}
