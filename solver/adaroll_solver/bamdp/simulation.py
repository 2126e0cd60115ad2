"""A policy and plain GRPO, run side by side on the same drawn outcomes."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from adaroll_solver.arguments import numbers, whole_number
from adaroll_solver.bamdp.decision_rule import DecisionRule, counts_at, running_successes
from adaroll_solver.bamdp.problem import Problem

MOST_GROUPS = 2**26  # batches × B; a result then takes 1.6 GB
OUTCOMES_AT_ONCE = 2**16


class FinalGroups:
    """The final groups of simulated batches, allocated one way. `Simulation` describes them."""

    def __init__(self, problem: Problem, counts: np.ndarray) -> None:
        self.successes, self.failures = counts  # each is [batches, B]
        self.values = problem.worth(self.successes, self.failures)
        self.value, self.value_error = _mean_and_error(self.values)
        self.mixed, self.mixed_error = _mean_and_error(counts.all(axis=0).mean(axis=1))
        self.solved = float((self.successes > 0).mean())

    def __repr__(self) -> str:
        return (
            f"value {self.value:.4g} ± {self.value_error:.2g}, "
            f"{self.mixed:.1%} of groups with a gradient, {self.solved:.1%} solved"
        )

    @property
    def sizes(self) -> np.ndarray:
        return self.successes + self.failures


class Simulation(FinalGroups):
    """The result of `Policy.simulate`: the policy's groups, and plain GRPO's for comparison.

    Attributes:
        successes: each group's successes under the policy, of shape (batches, B).
        failures: each group's failures under the policy, of shape (batches, B).
        sizes: each group's number of rollouts, of shape (batches, B).
        values: each batch's utility.
        value: the mean utility of a batch.
        value_error: the standard error of `value`.
        mixed: the share of groups with both a success and a failure, and so a gradient.
        mixed_error: the standard error of `mixed`.
        solved: the share of groups with a success.
        pass_rates: each question's pass rate, of shape (batches, B).
        uniform: the same figures, apart from `pass_rates`, for equal groups on the same outcomes.
    """

    def __init__(
        self, problem: Problem, counts: np.ndarray, uniform: FinalGroups, pass_rates: np.ndarray
    ) -> None:
        super().__init__(problem, counts)
        self.uniform, self.pass_rates = uniform, pass_rates

    def __repr__(self) -> str:
        return (
            f"Simulation of {len(self.values)} batches\n"
            f"  policy   {super().__repr__()}\n  uniform  {self.uniform!r}"
        )


def _mean_and_error(values: np.ndarray) -> tuple[float, float]:
    error = values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return float(values.mean()), float(error)


def simulate(
    rule: DecisionRule, pass_rates: ArrayLike | None, batches: int, waves: int | None, seed: int
) -> Simulation:
    problem = rule.problem
    batches = whole_number("batches", batches, 1, MOST_GROUPS // problem.batch_size)
    waves = None if waves is None else whole_number("waves", waves, 1)
    rng = np.random.default_rng(whole_number("seed", seed, 0))
    rates = draw_rates(problem, pass_rates, batches, rng)
    even, ends = problem.even_sizes()[None], []
    for successes in draw_outcomes(problem, rates, rng):
        sizes = rule.play(successes, waves)
        ends.append(np.array([counts_at(successes, sizes), counts_at(successes, even)], np.int32))
    own, uniform = np.concatenate(ends, axis=2)
    return Simulation(problem, own, FinalGroups(problem, uniform), rates)


def draw_rates(
    problem: Problem, pass_rates: ArrayLike | None, batches: int, rng: np.random.Generator
) -> np.ndarray:
    """[batches, B]: from the prior, or as given if there are B, or else drawn from those given."""
    shape = (batches, problem.batch_size)
    if pass_rates is None:
        return problem.prior.draw(rng, np.zeros(shape), np.zeros(shape))
    rates = numbers("pass_rates", pass_rates, at_most=1)
    if len(rates) == problem.batch_size:
        return np.broadcast_to(rates, shape)
    return rng.choice(rates, shape)


def draw_outcomes(
    problem: Problem, rates: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """The `running_successes` [batches, B, M + 1], a few batches at a time."""
    at_once = max(OUTCOMES_AT_ONCE // (problem.batch_size * problem.max_group), 1)
    for start in range(0, len(rates), at_once):
        some = rates[start : start + at_once]
        yield running_successes(rng.random((*some.shape, problem.max_group)) < some[..., None])
