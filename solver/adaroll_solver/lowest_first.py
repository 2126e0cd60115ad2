"""Minimum utilities: the next rollout goes to the lowest score.

To bring the minimum above a level, every question must be sampled until it first passes that
level. So under any policy P(min > level) is at most the chance that B independent first-passage
times fit in the budget. Lowest-first spends nothing else, and where a score never falls it reaches
that chance at every level at once: it is optimal.
"""

from typing import NamedTuple

import numpy as np

from adaroll_solver import convolution, lattice
from adaroll_solver.problem import Problem

ROUNDING = 1e-12  # scores this close, as a share of their range, are equal


class Bound(NamedTuple):
    value: float
    reached: bool  # whether it is lowest-first's own value


def index(problem: Problem) -> np.ndarray:
    """[M + 1, M + 1]: minus the score, with ties broken by the chance of rising at once."""
    levels = _levels(problem)
    span = (levels[-1] - levels[0]) or 1.0
    height, gaps = (problem.score - levels[0]) / span, np.diff(levels) / span
    here, p = height[:-1, :-1] + ROUNDING, problem.chance[:-1, :-1]
    rises = p * (height[1:, :-1] > here) + (1 - p) * (height[:-1, 1:] > here)
    return np.pad(rises, (0, 1)) * gaps[gaps > ROUNDING].min(initial=1.0) / 2 - height


def never_falls(problem: Problem) -> bool:
    """Whether no rollout past min_group can lower a score."""
    score, size = problem.score, problem.size[:-1, :-1]
    change = np.minimum(score[1:, :-1], score[:-1, 1:]) - score[:-1, :-1]
    open_to_choice = (size >= problem.min_group) & (size < problem.max_group)
    return bool((change[open_to_choice] >= -ROUNDING * np.ptp(_levels(problem))).all())


def bound(problem: Problem) -> Bound:
    """The lowest score + Σ over the gaps between scores of gap · P(all pass it within budget)."""
    levels = _levels(problem)
    # Skipping levels only raises the sum, since the chance falls as the level rises.
    kept = min(len(levels), lattice.affordable_thresholds(problem))
    steps = levels[np.linspace(0, len(levels) - 1, kept).round().astype(int)]
    key = np.where(problem.size < problem.min_group, -np.inf, problem.score)

    rise = 0.0
    passages = lattice.walk(problem, key, steps[:-1]).stops
    for level, gap, sizes in zip(steps[:-1], np.diff(steps), passages, strict=True):
        chance = convolution.chance_within(sizes, problem.batch_size, problem.budget)
        rise += gap * chance
        if chance * (steps[-1] - level) <= convolution.NEGLIGIBLE * rise:
            break
    return Bound(float(steps[0] + rise), kept == len(levels) and never_falls(problem))


def _levels(problem: Problem) -> np.ndarray:
    """The scores that a question can end with, rising."""
    allowed = (problem.size >= problem.min_group) & (problem.size <= problem.max_group)
    return np.unique(problem.score[allowed])
