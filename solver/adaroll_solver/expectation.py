"""Expected utilities under the prior: plain GRPO's, and an index policy's."""

import numpy as np

from adaroll_solver.problem import Problem

SIMULATED_ROLLOUTS = 4_000_000
MIN_BATCHES = 16


def uniform_value(problem: Problem) -> float:
    """The exact expected utility when the budget is spread as evenly as it divides."""
    size, larger_groups = divmod(problem.budget, problem.batch_size)
    value = (problem.batch_size - larger_groups) * _group_value(problem, size)
    return value + (larger_groups * _group_value(problem, size + 1) if larger_groups else 0.0)


def _group_value(problem: Problem, size: int) -> float:
    value, p = problem.score, problem.chance
    for _ in range(size):
        p = p[:-1, :-1]
        value = p * value[1:, :-1] + (1 - p) * value[:-1, 1:]
    return float(value[0, 0])


def simulated_value(problem: Problem, priority: np.ndarray) -> tuple[float, float]:
    """The mean utility of following `priority[s, f]` a rollout at a time; its standard error."""
    rng = np.random.default_rng(0)
    batches = max(MIN_BATCHES, SIMULATED_ROLLOUTS // (problem.batch_size * problem.max_group))
    successes = np.zeros((batches, problem.batch_size, problem.max_group + 1), np.int16)
    for n in range(problem.max_group):
        s = successes[..., n]
        successes[..., n + 1] = s + (rng.random(s.shape) < problem.chance[s, n - s])
    sizes = group_sizes(priority, successes[..., :-1], problem.budget)
    final = np.take_along_axis(successes, sizes[..., None], axis=-1)[..., 0]
    values = problem.score[final, sizes - final].sum(axis=1)
    return float(values.mean()), float(values.std(ddof=1) / np.sqrt(batches))


def group_sizes(priority: np.ndarray, successes: np.ndarray, budget: int) -> np.ndarray:
    """The sizes [batches, B] that `Policy.choose` reaches, found without stepping through it.

    `successes[batch, question, n]` counts those among the first n rollouts. A rollout waits for
    the worst-ranked state on the path to it, so the ones taken are the `budget` that wait least.
    """
    batches, batch_size, max_group = successes.shape
    size = np.indices(priority.shape).sum(axis=0)
    # States by falling priority and then rising size, as `choose` orders them.
    level = np.unique(-priority, return_inverse=True)[1].reshape(priority.shape)
    rank = (level * 2 * max_group + size)[successes, np.arange(max_group) - successes]
    wait = np.maximum.accumulate(rank, axis=-1).reshape(batches, -1)
    place = wait * wait.shape[1] + np.arange(wait.shape[1])  # ties go to the earlier question
    last = np.partition(place, budget - 1, axis=1)[:, budget - 1, None]
    return (place <= last).reshape(batches, batch_size, max_group).sum(axis=-1)
