"""Priorities for questions that have been seen before, and so each have a prior of their own."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from adaroll_solver.bamdp.priorities import Priorities
from adaroll_solver.bamdp.problem import Problem

# Each distinct history needs its own table, so counts are rounded to these. A longer history is
# first scaled down to the last of them: by then the model that made it has changed.
GRID = np.array([0, 0.5, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32])
_EDGES = (GRID[1:] + GRID[:-1]) / 2
LARGEST_GROUP_WITH_HISTORY = 128  # all the tables then take 200 MB


class Histories:
    """A table of priorities for each rounded history, solved on first use and then kept."""

    def __init__(self, problem: Problem, index: Callable[[Problem], np.ndarray]) -> None:
        if problem.max_group > LARGEST_GROUP_WITH_HISTORY:
            raise ValueError(
                f"history needs a max_group of at most {LARGEST_GROUP_WITH_HISTORY}, "
                f"not {problem.max_group}"
            )
        self._problem, self._index = problem, index
        self._tables: dict[tuple[int, int], Priorities] = {}

    def solve_all(self) -> None:
        """Solves every table now, so that none has to be solved on its first use."""
        least = np.append(0, _EDGES)
        for wins, losses in itertools.product(range(len(GRID)), repeat=2):
            if least[wins] + least[losses] <= GRID[-1]:
                self._table(wins, losses)

    def queue(
        self,
        history: np.ndarray,
        successes: np.ndarray,
        failures: np.ndarray,
        pending: np.ndarray,
        depth: int,
    ) -> np.ndarray:
        """As `Priorities.queue`, for one batch with earlier (successes, failures) [2, B]."""
        scaled = history * GRID[-1] / np.maximum(history.sum(axis=0), GRID[-1])
        points, which = np.unique(np.digitize(scaled, _EDGES).T, axis=0, return_inverse=True)
        queue = np.empty((len(successes), depth), np.int64)
        for number, point in enumerate(points.tolist()):
            at = which.ravel() == number
            queue[at] = self._table(*point).queue(successes[at], failures[at], pending[at], depth)
        return queue

    def _table(self, wins: int, losses: int) -> Priorities:
        if (wins, losses) not in self._tables:
            informed = dataclasses.replace(self._problem, history=(GRID[wins], GRID[losses]))
            self._tables[wins, losses] = Priorities(informed, self._index(informed))
        return self._tables[wins, losses]
