"""What a policy says of itself, where it follows a table of priorities."""

import functools
import math

import numpy as np
import pytest
from scipy import stats

from adaroll_jax import Beta, Utility, solve_policy
from adaroll_solver.bamdp import expectation
from tests.solver.bamdp import brute_force
from tests.solver.bamdp.problems import CASES, optimum, priority_method, random_problem

pytestmark = pytest.mark.usefixtures("optimised")


@pytest.mark.parametrize("case", CASES)
def test_uniform_policy_optimum_and_bound_are_in_order(case):
    arguments = random_problem(case)
    policy = solve_policy(**arguments, method=priority_method(arguments))
    batch_size, budget, utility, prior = list(arguments.values())[:4]
    uniform = brute_force.value_of_equal_groups(batch_size, budget, utility, prior)
    followed = brute_force.value_of_following(policy, utility, prior)
    best = optimum(case)

    assert policy.uniform_value == pytest.approx(uniform)
    assert policy.value == pytest.approx(followed, abs=1e-10 + 4 * policy.value_error)
    assert uniform - 1e-10 - 4 * policy.value_error <= followed
    assert best <= policy.upper_bound + 1e-10
    assert followed == pytest.approx(best) or not policy.exact


@pytest.mark.parametrize("method", ["auto", "exact"])
@pytest.mark.parametrize(
    "score",
    [
        lambda s, f: -np.exp(4.0 * f),
        lambda s, f: np.where(s + f == 0, -1e9, s * f / np.maximum(s + f, 1)),
        lambda s, f: np.where(s + f == 0, -1e13, s * f / np.maximum(s + f, 1) ** 2),
    ],
)
def test_a_minimum_is_exact_however_wide_its_scores_range(score, method):
    arguments = {"utility": Utility(score, "min"), "prior": Beta(5, 1), "min_group": 0}
    policy = solve_policy(2, 12, **arguments, method=method)
    best = brute_force.optimum(2, 12, **arguments, max_group=12)
    followed = brute_force.value_of_following(policy, arguments["utility"], arguments["prior"])
    assert policy.exact
    assert (policy.value, policy.upper_bound, followed) == pytest.approx((best,) * 3)


@pytest.mark.parametrize("scale", [1e-50, 1e50])
def test_a_sums_scale_changes_no_decision(scale):
    scaled = solve_policy(16, 128, utility=Utility(lambda s, f: scale * (s * f > 0)))
    assert scaled.value / scale == pytest.approx(solve_policy(16, 128).value)


def test_blocks_of_one_are_equal_groups():
    policy = solve_policy(8, 64, utility="min_variance", block_size=1)
    assert (policy.method, policy.value) == ("uniform", policy.uniform_value)


def test_equal_groups_are_kept_where_the_rule_would_lose_to_them():
    # A third rollout spoils a group, which lowest-first cannot foresee.
    utility = Utility(lambda s, f: np.where(s + f > 2, -1, s), "min")
    policy = solve_policy(3, 6, utility=utility, min_group=1, method="lowest_first")
    assert (policy.method, policy.exact) == ("uniform", False)
    assert brute_force.value_of_following(policy, utility, policy.prior) == pytest.approx(
        policy.value
    )
    assert policy.value == policy.uniform_value > 0


@pytest.mark.parametrize("utility", brute_force.SCORES)
@pytest.mark.parametrize("batch_size", [24, 3000])
def test_a_sums_computed_value_agrees_with_simulation(utility, batch_size):
    policy = solve_policy(batch_size, 5 * batch_size, utility=utility, max_group=12)
    result = policy.simulate(batches=150_000 // batch_size)
    assert policy.value_error == 0
    assert policy.value == pytest.approx(result.value, abs=4 * result.value_error)


@pytest.mark.parametrize("utility", ["mixed", "sum_advantage"])
def test_leaving_out_unlikely_totals_changes_no_value(utility, monkeypatch):
    value = solve_policy(2000, 7000, utility=utility, max_group=8).value
    monkeypatch.setattr(
        expectation, "likely_totals", lambda x, groups: (0, int(np.sum(groups)) * (x.shape[-1] - 1))
    )
    assert solve_policy(2000, 7000, utility=utility, max_group=8).value == pytest.approx(
        value, 1e-10
    )


@pytest.mark.parametrize("utility", ["sum_advantage", "min_advantage"])
def test_a_value_too_costly_to_compute_is_simulated_and_says_so(utility, monkeypatch):
    computed = solve_policy(8, 64, utility=utility)
    monkeypatch.setattr(expectation, "AFFORDABLE_VISITS", 5000)
    simulated = solve_policy(8, 64, utility=utility)
    assert computed.value_error == 0 < simulated.value_error
    assert simulated.value == pytest.approx(computed.value, abs=4 * simulated.value_error)
    assert simulated.upper_bound >= computed.upper_bound
    assert "simulated" in repr(simulated)


@pytest.mark.parametrize("budget", [299, 300, 450, 1000, 3000])
def test_a_tiny_chance_keeps_its_digits(budget):
    sizes = np.array([0, 0, 0.3, 0.1, 0, 0.2, 0.05, 0, 0.1])
    direct = functools.reduce(np.convolve, [sizes] * 150)[: budget + 1].sum()
    found = expectation.chance_within(sizes[None], np.array([150]), budget)
    assert found == pytest.approx(direct, rel=1e-9, abs=0)


def test_all_solved_in_a_large_batch():
    # With room for every question to reach max_group, only that limit can leave one unsolved.
    policy = solve_policy(200, 200 * 10 - 1, utility="all_solved", prior=Beta(1, 1), max_group=10)
    assert policy.exact
    assert math.log(policy.value) == pytest.approx(200 * math.log(10 / 11), rel=1e-9)


def test_a_minimum_that_no_simulated_batch_raised_is_not_called_computed():
    policy = solve_policy(128, 1024, utility="min_variance")
    assert policy.value == 0 < policy.uniform_value < policy.value_error <= policy.upper_bound


@pytest.mark.parametrize("utility", brute_force.SCORES)
def test_uniform_value_is_the_beta_binomial_mean(utility):
    def group(n):
        score = brute_force.SCORES[utility]
        return sum(stats.betabinom.pmf(s, n, 0.7, 2) * score(s, n - s) for s in range(n + 1))

    policy = solve_policy(9, 56, utility=utility, prior=Beta(0.7, 2))
    assert policy.uniform_value == pytest.approx(7 * group(6) + 2 * group(7))


def test_policy_is_exact_where_the_limits_leave_no_choice():
    policy = solve_policy(4, 8, utility="solved", prior=Beta(1, 1))
    assert policy.exact
    assert policy.value == policy.upper_bound == pytest.approx(4 * 2 / 3)
    assert policy.value_error == 0
