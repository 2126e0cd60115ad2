import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from adaroll_jax import Beta, Utility, solve_policy
from adaroll_solver.expectation import group_sizes
from adaroll_solver.lagrangian import relax
from adaroll_solver.priorities import Priorities
from adaroll_solver.problem import make_problem
from tests.solver.brute_force import SCORES


def test_what_is_owed_comes_first():
    policy = solve_policy(3, 24, min_group=3)
    chosen = policy.choose([1, 0, 0], [0, 5, 0], pending=[0, 0, 2], count=3)
    assert sorted(chosen) == [0, 0, 2]


def test_rollouts_go_to_the_group_without_a_gradient():
    policy = solve_policy(3, 24)
    assert policy.choose([1, 0, 2], [1, 2, 1], count=4).tolist() == [1] * 4


def test_fewer_are_chosen_only_when_the_budget_runs_out():
    policy = solve_policy(2, 8)
    assert len(policy.choose([1, 0], [1, 2], pending=[1, 1], count=5)) == 2
    assert policy.choose([2, 2], [2, 2]).shape == (0,)


@pytest.mark.parametrize("utility", SCORES)
def test_any_schedule_spends_the_budget_within_the_limits(utility):
    rng = np.random.default_rng(0)
    policy = solve_policy(6, 40, utility=utility, min_group=3, max_group=9)
    for _ in range(10):
        rates = rng.beta(0.4, 0.4, size=6)
        successes, failures, pending = np.zeros((3, 6), int)
        for _ in range(40):
            chosen = policy.choose(successes, failures, pending, count=rng.integers(1, 12))
            for question in chosen:  # many at once are the same as one at a time
                assert policy.choose(successes, failures, pending) == [question]
                pending[question] += 1
            landed = rng.binomial(pending, 0.5)
            won = rng.binomial(landed, rates)
            successes, failures, pending = (
                successes + won,
                failures + landed - won,
                pending - landed,
            )
        sizes = successes + failures + pending
        assert sizes.sum() == 40
        assert 3 <= sizes.min() <= sizes.max() <= 9


def test_priority_in_flight_is_the_mean_index_over_predicted_outcomes():
    problem = make_problem(4, 32, utility="mixed", prior=Beta(0.4, 0.7), min_group=2, max_group=12)
    indices = relax(problem).indices
    priority = Priorities(problem, indices)
    for s, f, k in [(0, 0, 2), (0, 3, 4), (2, 0, 9), (0, 1, 1)]:
        won = np.arange(k + 1)
        mean = stats.betabinom.pmf(won, k, 0.4 + s, 0.7 + f) @ indices[s + won, f + k - won]
        assert priority(s, f, k) == pytest.approx(mean, rel=1e-6)


@pytest.mark.parametrize("utility", SCORES)
def test_simulation_takes_the_steps_that_replay_takes(utility):
    rng = np.random.default_rng(1)
    problem = make_problem(5, 30, utility=utility, prior=Beta(0.5, 0.5), min_group=2, max_group=12)
    policy = solve_policy(5, 30, utility=utility, max_group=12)
    outcomes = rng.random((20, 5, 12)) < rng.beta(0.5, 0.5, (20, 5, 1))
    priority = Priorities(problem, relax(problem).indices).settled
    sizes = group_sizes(priority, outcomes.cumsum(axis=-1) - outcomes, budget=30)
    np.testing.assert_array_equal(sizes, [policy.replay(batch) for batch in outcomes])


def test_paper_names_and_a_users_utility_solve_as_the_named_one():
    named = solve_policy(4, 32, utility="sum_advantage").upper_bound
    assert solve_policy(4, 32, utility="U6").upper_bound == named
    assert solve_policy(4, 32, utility=Utility(lambda s, f: s * f / (s + f))).upper_bound == named


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: solve_policy(4, 7), "raise the budget to 8"),
        (lambda: solve_policy(4, 33, max_group=8), "lower the budget to 32"),
        (lambda: solve_policy(0, 8), "batch_size"),
        (lambda: solve_policy(4, 32.5), "budget"),
        (lambda: solve_policy(4, 4000), "max_group must be at most 512"),
        (lambda: solve_policy(4, 32, utility="mxed"), "Did you mean 'mixed'"),
        (
            lambda: solve_policy(4, 32, utility=Utility(lambda s, f: s / f)),
            "utility must be finite",
        ),
        (lambda: solve_policy(4, 32, prior=(1, 1)), "prior"),
        (lambda: solve_policy(4, 32, utility=Utility(lambda s, f: min(s, f))), "on arrays"),
        (lambda: Beta(0, 1), "alpha"),
        (lambda: Beta(1, float("nan")), "beta"),
        (lambda: solve_policy(2, 16).choose([0], [0, 0]), "successes"),
        (lambda: solve_policy(2, 16).choose([0, 0], [-1, 0]), "failures"),
        (lambda: solve_policy(2, 16).choose([0, 0], [0, 0], [0.5, 0]), "pending"),
        (lambda: solve_policy(2, 16).choose([9, 0], [0, 9]), "budget = 16"),
        (lambda: solve_policy(2, 16).replay([[0, 1], [0, 0]]), r"outcomes\[1\]\[2\]"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_solving_imports_little_and_changes_no_setting():
    program = """
import sys, jax
settings = dict(jax.config.values)
from adaroll_jax import solve_policy
solve_policy(8, 64).choose([0] * 8, [0] * 8)
assert not {"flax", "datasets", "gin"} & set(sys.modules)
assert {name: jax.config.values[name] for name in settings} == settings
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
