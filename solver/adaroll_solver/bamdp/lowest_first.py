"""Minimum utilities: the next rollout goes to the lowest score.

To bring the minimum above a level, every question must be sampled until it first passes that
level. So under any policy P(min > level) is at most the chance that B independent first-passage
times fit in the budget. Lowest-first spends nothing else, and where a score never falls it reaches
that chance at every level at once: it is optimal.
"""

import numpy as np

from adaroll_solver.bamdp import expectation
from adaroll_solver.bamdp.problem import Problem

ROUNDING = 1e-12  # scores this close, as a share of their size, are equal


def index(problem: Problem) -> np.ndarray:
    """[M + 1, M + 1]: minus the score's rank, with ties broken by the chance of rising at once."""
    rank, p = _ranks(problem), problem.chance[:-1, :-1]
    rises = p * (rank[1:, :-1] > rank[:-1, :-1]) + (1 - p) * (rank[:-1, 1:] > rank[:-1, :-1])
    return np.pad(rises, (0, 1)) / 2 - rank


def never_falls(problem: Problem) -> bool:
    """Whether no rollout past min_group can lower a score."""
    rank, size = _ranks(problem), problem.size[:-1, :-1]
    falls = np.minimum(rank[1:, :-1], rank[:-1, 1:]) < rank[:-1, :-1]
    return not falls[(size >= problem.min_group) & (size < problem.max_group)].any()


def bound(problem: Problem) -> float:
    """The lowest score + Σ over the gaps between scores of gap · P(all pass it within budget)."""
    levels = levels_of(problem)
    # Skipping levels only raises the sum, since the chance falls as the level rises.
    kept = min(len(levels), expectation.affordable_thresholds(problem))
    steps = levels[np.linspace(0, len(levels) - 1, kept).round().astype(int)]
    key = np.where(problem.size < problem.min_group, -np.inf, problem.score)

    floor, rise = steps[0], 0.0
    kinds = problem.kinds
    groups = np.array([len(kind.questions) for kind in kinds])
    passages = np.stack([expectation.walk(x.problem, key, steps[:-1]).stops for x in kinds], axis=1)
    for level, higher, sizes in zip(steps[:-1], steps[1:], passages, strict=True):
        chance = expectation.chance_within(sizes, groups, problem.budget)
        if chance > 1 - ROUNDING:  # a far lower score that is sure to be left must cost no digits
            floor = higher
            continue
        rise += (higher - level) * chance
        if chance * (steps[-1] - level) <= expectation.NEGLIGIBLE * rise:
            break
    return float(floor + rise)


def levels_of(problem: Problem) -> np.ndarray:
    """The scores that a question can end with, rising."""
    allowed = (problem.size >= problem.min_group) & (problem.size <= problem.max_group)
    return np.unique(problem.score[allowed])


def _ranks(problem: Problem) -> np.ndarray:
    """[M + 1, M + 1]. Unlike scores, ranks stay apart in float32 whatever the utility's scale."""
    levels = levels_of(problem)
    distinct = levels[1:][~np.isclose(levels[1:], levels[:-1], rtol=ROUNDING, atol=0)]
    return np.searchsorted(distinct, problem.score, side="right")
