"""One question's way through the states (s, f), under the prior."""

from typing import NamedTuple

import numpy as np
from scipy import special

from adaroll_solver.bamdp.problem import Problem

# A walk visits each state once for each threshold. This many visits take about a second.
AFFORDABLE_VISITS = 100_000_000


class Walk(NamedTuple):
    """Where one question stops and what it gains, under each of several stopping thresholds.

    Each field is [thresholds, M + 1], by the number of rollouts so far.
    """

    stops: np.ndarray  # the chance of stopping there
    gains: np.ndarray  # the expected change in score from the next rollout; 0 on stopped paths


def affordable_thresholds(problem: Problem) -> int:
    return 2 * AFFORDABLE_VISITS // problem.score.size


def walk(problem: Problem, key: np.ndarray, thresholds: np.ndarray) -> Walk:
    """For each threshold, samples a question until key[s, f] is above it, or max_group is spent."""
    stops, gains = np.zeros((2, len(thresholds), problem.max_group + 1))
    mass = np.ones((len(thresholds), 1))
    for n in range(problem.max_group + 1):
        states = _states_of_size(n)
        going = mass * (key[states] <= thresholds[:, None])
        stops[:, n], gains[:, n] = (mass - going).sum(axis=1), going @ problem.drift[states]
        mass = _after_a_rollout(going, problem.chance[states])
    return Walk(stops, gains)


def group_outcomes(problem: Problem, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The score and the chance of 0 to `size` successes in a group of fixed size."""
    mass = np.ones(1)
    for n in range(size):
        mass = _after_a_rollout(mass, problem.chance[_states_of_size(n)])
    return problem.score[_states_of_size(size)], mass


def multinomial(counts: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """The chance that `counts[..., i]` questions have the outcome of chance `chances[i]`."""
    logs = special.xlogy(counts, chances) - special.gammaln(counts + 1)
    return np.exp(logs.sum(axis=-1) + special.gammaln(counts.sum(axis=-1) + 1))


def _states_of_size(n: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(n + 1), n - np.arange(n + 1)


def _after_a_rollout(mass: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """`mass` [..., n + 1] is by successes."""
    after = np.zeros((*mass.shape[:-1], len(chance) + 1))
    after[..., :-1] = mass * (1 - chance)
    after[..., 1:] += mass * chance
    return after
