"""Numbers the states of a whole batch, so that a layer's values are one array.

Once min_group is paid, a question is in a *cell* (s, f), and cells are numbered by size and then
by successes. Questions are exchangeable, so a batch's state is its cells in falling order. *Layer*
t holds the states that have spent t spare rollouts. A state's *number* is its place in its layer
in lexicographic order: a sum of B table entries, with no search.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from adaroll_solver.bamdp.problem import Problem
from adaroll_solver.errors import InputError

# Work is states × B²: a state has 2·B successors, and numbering each takes B look-ups.
MOST_WORK = 10**9
LARGEST_BLOCK = 64


class JointStates(NamedTuple):
    """The tables that convert between a batch's state and its number within its layer."""

    successes: np.ndarray  # [cells]
    failures: np.ndarray  # [cells]
    extra: np.ndarray  # [cells], the size above min_group
    below: np.ndarray  # [B + 1, spare + 1, cells + 1]: the states of k questions in layer t whose
    # cells are all below c

    @classmethod
    def of(cls, problem: Problem) -> "JointStates":
        n, s = np.tril_indices(problem.max_group + 1)
        n, s = n[n >= problem.min_group], s[n >= problem.min_group]
        extra, cells = n - problem.min_group, np.arange(len(n))
        below = np.zeros((problem.batch_size + 1, problem.spare + 1, len(n) + 1), np.int32)
        below[0, 0] = 1
        for k in range(1, problem.batch_size + 1):
            for layer in range(problem.spare + 1):
                # If c is the highest cell, the other k − 1 are below c + 1 and spend the rest.
                rest = below[k - 1, np.maximum(layer - extra, 0), cells + 1]
                below[k, layer, 1:] = np.cumsum(rest * (extra <= layer))
        return cls(s, n - s, extra, below)

    @property
    def layer_sizes(self) -> np.ndarray:
        return self.below[-1, :, -1]

    def number(self, cells: Any) -> Any:
        """The number of each state in `cells` [..., B]. Works on NumPy and JAX arrays."""
        place = np.arange(cells.shape[-1])
        spent_from_here = self.extra[cells] @ (place[:, None] >= place).astype(np.int32)
        return self.below[len(place) - place, spent_from_here, cells].sum(axis=-1)

    def cells(self, layer: int, numbers: np.ndarray) -> np.ndarray:
        """[len(numbers), B]: the inverse of `number`."""
        columns, spent, width = [], np.full(len(numbers), layer), self.below.shape[-1]
        for table in self.below[:0:-1, : layer + 1]:
            # Raising each row above the last lets one search serve every row.
            lift = np.cumsum(table[:, -1], dtype=np.int64) - table[:, -1]
            rows = (table + lift[:, None]).ravel()
            cell = np.searchsorted(rows, numbers + lift[spent], side="right") - 1 - spent * width
            columns.append(cell)
            numbers, spent = numbers - table[spent, cell], spent - self.extra[cell]
        return np.stack(columns, axis=-1, dtype=np.int32)


def work(problem: Problem) -> float:
    """The cost of solving, as states × B². It is infinite if clearly above MOST_WORK."""
    if problem.batch_size > LARGEST_BLOCK or _log10_fewest_states(problem) > math.log10(MOST_WORK):
        return math.inf
    return count_states(problem) * problem.batch_size**2


def check_size(problem: Problem) -> None:
    if problem.leaves_no_choice or (cost := work(problem)) <= MOST_WORK:
        return
    size, fewest = problem.batch_size, math.floor(_log10_fewest_states(problem))
    states = f"{cost / size**2:.3g}" if math.isfinite(cost) else f"at least 1e{fewest}"
    raise InputError(
        f"an exact solution for {size} questions and {problem.budget} rollouts has {states} "
        f"states. The limit is {LARGEST_BLOCK} questions, and {MOST_WORK:.0e} / questions² = "
        f"{MOST_WORK / size**2:.3g} states. Lower block_size or max_group, or leave the choice of "
        "method to the solver."
    )


def _log10_fewest_states(problem: Problem) -> float:
    """A lower bound that costs nothing: the states whose groups are all equal."""
    b, g = problem.batch_size, problem.budget // problem.batch_size
    return (math.lgamma(b + g + 1) - math.lgamma(b + 1) - math.lgamma(g + 1)) / math.log(10)


def count_states(problem: Problem) -> float:
    """Counts the states of all layers without listing them, in B²·spare·M steps."""
    batch_size, spare = problem.batch_size, problem.spare
    ways = np.zeros((batch_size + 1, spare + 1))  # by questions and layer, from the sizes so far
    ways[0, 0] = 1
    for extra, size in enumerate(range(problem.min_group, problem.max_group + 1)):
        smaller = ways.copy()
        for m in range(1, min(batch_size, spare // extra if extra else batch_size) + 1):
            # m questions of this size have C(size + m, m) multisets of outcomes.
            ways[m:, m * extra :] += math.comb(size + m, m) * smaller[:-m, : spare + 1 - m * extra]
    return float(ways[-1].sum())
