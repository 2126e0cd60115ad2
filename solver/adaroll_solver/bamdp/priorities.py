"""The order in which questions get rollouts, read from a table of priorities.

A rollout's *wait* is an integer, and the lowest waits are served first. Laid out as a *queue*
[..., B, depth], entry k is the wait of a question's k-th next rollout. That rollout cannot start
before the ones ahead of it, so its wait is the worst on the way to it, and a whole run of
choices is one sort.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable

import numpy as np

from adaroll_solver.bamdp.problem import LARGEST_GROUP, Problem
from adaroll_solver.errors import InputError

_SIZE_BITS = LARGEST_GROUP.bit_length()
NEVER = np.iinfo(np.int64).max  # the wait of a rollout past max_group


def triangle(n: np.ndarray | int) -> np.ndarray:
    """The number of states (s, f) with s + f < n. A state's own number is triangle(s + f) + s."""
    return np.multiply(n, n + 1) // 2


class Priorities:
    """Ranks questions for the next rollout, from their successes, failures and pending rollouts.

    priority(s, f, k) is the mean index over the outcomes that k pending rollouts may have. It is
    infinite while a question has fewer than min_group rollouts. Ties go to the smaller group.
    """

    def __init__(self, problem: Problem, index: np.ndarray) -> None:
        self._max_group = problem.max_group
        n, s = np.tril_indices(problem.max_group)
        mean, chance = index[s, n - s], problem.chance[s, n - s]
        if problem.combine == "sum":  # an exact change of scale, into the range of float32
            mean = np.ldexp(mean, 100 - np.frexp(np.abs(problem.score).max())[1])
        by_pending = []  # entry k holds the states with s + f + k < M
        for pending in range(problem.max_group):
            owed = n[: len(mean)] + pending < problem.min_group
            by_pending.append(_falling_order(np.where(owed, np.inf, mean)))
            kept = len(mean) - (problem.max_group - pending)  # all but the largest size
            failed, p = np.arange(kept) + n[:kept] + 1, chance[:kept]
            mean = p * mean[failed + 1] + (1 - p) * mean[failed]
        self._levels = np.concatenate(by_pending)
        self._starts = np.cumsum([0, *map(len, by_pending)])

    def wait(
        self, successes: np.ndarray, failures: np.ndarray, pending: np.ndarray | int = 0
    ) -> np.ndarray:
        """The wait of each question's next rollout. The lowest is served first."""
        graded = successes + failures
        size = graded + pending
        place = self._starts.take(pending, mode="clip") + (triangle(graded) + successes)
        level = self._levels.take(place, mode="clip").astype(np.int64)
        return np.where(size < self._max_group, (level << _SIZE_BITS) + size, NEVER)

    def queue(
        self, successes: np.ndarray, failures: np.ndarray, pending: np.ndarray, depth: int
    ) -> np.ndarray:
        """[..., B, depth]: the waits of the next rollouts, if no outcome arrives meanwhile."""
        ahead = pending[..., None] + np.arange(depth)
        return as_queue(self.wait(successes[..., None], failures[..., None], ahead))


class PrioritiesByQuestion(Priorities):
    """Several tables, each with the questions that it ranks. The tables' waits are comparable."""

    def __init__(self, tables: Iterable[tuple[Priorities, np.ndarray]]) -> None:
        self._tables = list(tables)

    def wait(
        self, successes: np.ndarray, failures: np.ndarray, pending: np.ndarray | int = 0
    ) -> np.ndarray:
        """The arguments broadcast to [..., B, depth]."""
        counts = np.broadcast_arrays(successes, failures, pending)
        waits = np.empty(counts[0].shape, np.int64)
        for table, at in self._tables:
            waits[..., at, :] = table.wait(*(x[..., at, :] for x in counts))
        return waits


def _falling_order(priorities: np.ndarray) -> np.ndarray:
    """int32s that rise as the priorities fall, and can be compared between tables."""
    # Rounding to float32 turns indices that differ by float64 noise into ties.
    bits = priorities.astype(np.float32).view(np.int32)
    return np.where(bits < 0, bits & 0x7FFFFFFF, -bits)  # a float is a sign and a magnitude


def as_queue(waits: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(waits, axis=-1)


def served(queue: np.ndarray, count: int) -> np.ndarray:
    """Marks each batch's `count` lowest waits. Ties go to the earlier question."""
    waits = queue.reshape(*queue.shape[:-2], -1)
    last = np.partition(waits, count - 1, axis=-1)[..., count - 1, None]
    before, tied = waits < last, waits == last
    room = count - before.sum(axis=-1, keepdims=True)
    return (before | tied & (tied.cumsum(axis=-1, dtype=np.int32) <= room)).reshape(queue.shape)


def in_order(queue: np.ndarray, count: int) -> np.ndarray:
    """The questions of one batch's next `count` rollouts."""
    question, rollout = np.nonzero(served(queue, count))
    return question[np.argsort(queue[question, rollout], kind="stable")].astype(np.int64)


# Each distinct history needs its own table, so counts are rounded to these. A longer history is
# first scaled down to the last of them: by then the model that made it has changed.
GRID = np.array([0, 0.5, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32])
_EDGES = (GRID[1:] + GRID[:-1]) / 2
LARGEST_GROUP_WITH_HISTORY = 128  # all the tables then take 200 MB


class PrioritiesByHistory:
    """A table of priorities for each rounded history, solved on first use and then kept."""

    def __init__(self, problem: Problem, index: Callable[[Problem], np.ndarray]) -> None:
        if problem.max_group > LARGEST_GROUP_WITH_HISTORY:
            raise InputError(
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

    def after(self, history: np.ndarray) -> Priorities:
        """For one batch, whose questions have the earlier (successes, failures) [2, B]."""
        scaled = history * GRID[-1] / np.maximum(history.sum(axis=0), GRID[-1])
        points, which = np.unique(np.digitize(scaled, _EDGES).T, axis=0, return_inverse=True)
        return PrioritiesByQuestion(
            (self._table(*point), which.ravel() == number)
            for number, point in enumerate(points.tolist())
        )

    def _table(self, wins: int, losses: int) -> Priorities:
        if (wins, losses) not in self._tables:
            informed = dataclasses.replace(self._problem, history=(GRID[wins], GRID[losses]))
            self._tables[wins, losses] = Priorities(informed, self._index(informed))
        return self._tables[wins, losses]
