"""Expected utilities under the prior, computed and not simulated."""

import bisect

import numpy as np

from adaroll_solver.bamdp import convolution, lattice
from adaroll_solver.bamdp.priorities import NEVER, Priorities
from adaroll_solver.bamdp.problem import Problem


def uniform_value(problem: Problem) -> float:
    """The expected utility when the budget is spread as evenly as possible."""
    sizes = problem.even_sizes()
    groups = [
        (count, *lattice.group_outcomes(kind.problem, size))
        for kind in problem.kinds
        for size, count in zip(*np.unique(sizes[kind.questions], return_counts=True), strict=True)
    ]
    if problem.combine == "sum":
        return float(sum(count * (chances @ scores) for count, scores, chances in groups))
    # E[min] = the lowest score + Σ over the gaps between scores of gap · P(every group is above).
    levels = np.unique(np.concatenate([scores for _, scores, _ in groups]))
    above = [((scores > levels[:-1, None]) @ chances) ** n for n, scores, chances in groups]
    return float(levels[0] + np.diff(levels) @ np.prod(above, axis=0))


def index_value(problem: Problem, priorities: Priorities) -> float | None:
    """A sum's expected utility under `priorities`, or None if it is too slow to compute.

    The policy lets a threshold on the wait rise, and at each value takes the questions in turn and
    samples each until its wait is above it. So question j's (n + 1)-th rollout is made if the
    earlier questions' sizes at its threshold, and the later ones' at the threshold before, leave
    room for n + 1. Those sizes are independent of each other and of j's outcomes.
    """
    batch_size, budget = problem.batch_size, problem.budget
    waits = priorities.wait(*np.indices(problem.score.shape))
    thresholds = np.append(-NEVER, _records(waits))

    def totals(threshold: int) -> tuple[int, int]:
        (sizes,) = lattice.walk(problem, waits, np.array([threshold])).stops
        return convolution.likely_totals(sizes, batch_size)

    # Below these thresholds the budget is sure to last, and above them it is sure to be spent.
    first = max(bisect.bisect_right(thresholds, budget, key=lambda t: totals(t)[1]) - 1, 0)
    last = bisect.bisect_left(thresholds, budget, key=lambda t: totals(t)[0])
    thresholds = thresholds[min(first, last) : last + 1]
    if len(thresholds) > lattice.affordable_thresholds(problem):
        return None

    stops, gains = lattice.walk(problem, waits, thresholds)
    value = batch_size * (problem.score[0, 0] + gains[0].sum())
    room = budget - 1 - np.arange(problem.max_group + 1)
    for before, after, gain in zip(stops[:-1], stops[1:], np.diff(gains, axis=0), strict=True):
        if gain.any():
            value += gain @ convolution.places_with_room(before, after, batch_size, room)
    return float(value)


def _records(waits: np.ndarray) -> np.ndarray:
    """The waits that some path meets as its worst so far. No other threshold changes anything."""
    worst, found = waits[:1, 0], [waits[:1, 0]]  # by successes, along the mildest path
    for n in range(1, len(waits) - 1):
        mildest = np.minimum(np.append(worst, NEVER), np.append(NEVER, worst))
        worst = np.maximum(mildest, waits[np.arange(n + 1), n - np.arange(n + 1)])
        found.append(worst)
    return np.unique(np.concatenate(found))
