"""Published allocators that generate more than N rollouts, and train on N at most.

Both wait for a group's outcomes, so a group with an ungraded rollout is left as it is.
"""

from typing import TYPE_CHECKING

import numpy as np

from adaroll_jax.allocation.protocol import AllocatorState, Stateless, Tally
from adaroll_jax.allocation.uniform import fill_evenly

if TYPE_CHECKING:
    from adaroll_jax.config.allocation import Allocation


class ReinforceAda(Stateless):
    """Rounds of G, until a question has G/2 of each outcome. Trains on G, as balanced as can be."""

    def __init__(self, settings: "Allocation") -> None:
        self._round, self._most = settings.group_size, settings.largest_group
        self.max_in_flight = settings.budget
        self.candidates, self.most_rollouts = settings.batch_size, settings.batch_size * self._most

    def choose(
        self, state: AllocatorState, questions: np.ndarray, tally: Tally, count: int
    ) -> np.ndarray:
        short = np.minimum(tally.successes, tally.failures) < max(self._round // 2, 1)
        another = short & (tally.pending == 0)
        rounds = -(-(tally.sizes + another) // self._round)
        return fill_evenly(tally, count, group_size=np.minimum(rounds * self._round, self._most))

    def trained(self, group_id: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        kept = np.zeros(len(outcome), bool)
        for group in np.unique(group_id):
            right, wrong = (np.flatnonzero((group_id == group) & (outcome == x)) for x in (1, 0))
            rights = min(len(right), max(self._round // 2, self._round - len(wrong)))
            kept[right[:rights]] = kept[wrong[: self._round - rights]] = True
        return kept


class DynamicSampling(Stateless):
    """DAPO's: a group whose outcomes are all alike is thrown away, and a new question drawn."""

    def __init__(self, settings: "Allocation") -> None:
        self._batch_size, self._group_size = settings.batch_size, settings.group_size
        self.max_in_flight = settings.budget
        self.candidates = settings.batch_size * settings.max_draws
        self.most_rollouts = settings.budget * settings.max_draws

    def choose(
        self, state: AllocatorState, questions: np.ndarray, tally: Tally, count: int
    ) -> np.ndarray:
        thrown_away = (np.maximum(tally.successes, tally.failures) == self._group_size).sum()
        drawn = np.arange(self.candidates) < self._batch_size + thrown_away
        return fill_evenly(tally, count, group_size=drawn * self._group_size)

    def trained(self, group_id: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        return np.isin(group_id, np.intersect1d(group_id[outcome == 1], group_id[outcome == 0]))
