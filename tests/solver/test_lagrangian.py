import numpy as np
import pytest
from scipy import stats

from adaroll_jax import Beta, Utility, solve_policy
from adaroll_solver.lagrangian import relax
from adaroll_solver.problem import make_problem
from tests.solver import brute_force

every_utility = pytest.mark.parametrize("utility", brute_force.SCORES)


@every_utility
@pytest.mark.parametrize(("max_group", "stride"), [(9, 1), (60, 301)])
def test_index_is_the_highest_price_at_which_going_on_pays(utility, max_group, stride):
    # At 60 there are more states than prices in a sweep.
    prior = Beta(0.42, 0.6)
    problem = make_problem(50, 400, utility=utility, prior=prior, min_group=2, max_group=max_group)
    indices = relax(problem).indices
    states = [(s, n - s) for n in range(2, max_group) for s in range(n + 1)][::stride]
    expected = [brute_force.index(utility, prior, max_group, *state) for state in states]
    np.testing.assert_allclose([indices[state] for state in states], expected, rtol=1e-6, atol=1e-9)


@every_utility
@pytest.mark.parametrize("seed", range(4))
def test_optimum_lies_between_the_policy_and_its_bound(utility, seed):
    rng = np.random.default_rng(seed)
    prior, batch_size = Beta(*rng.uniform(0.2, 3, size=2)), int(rng.integers(2, 4))
    budget, limits = int(rng.integers(8, 12)), {"min_group": seed % 3, "max_group": 7}
    policy = solve_policy(batch_size, budget, utility=utility, prior=prior, **limits)

    best = brute_force.optimum(batch_size, budget, utility, prior, **limits)
    followed = brute_force.value_of_following(policy, utility, prior)
    assert 0.9 * best <= followed <= best + 1e-9
    assert best <= policy.upper_bound + 1e-9
    assert policy.value == pytest.approx(followed, abs=4 * policy.value_error)
    assert not policy.exact


@every_utility
def test_policy_nears_its_bound_and_beats_uniform_in_a_large_batch(utility):
    policy = solve_policy(128, 1024, utility=utility, prior=Beta(0.36, 0.5))
    assert 0.99 * policy.upper_bound < policy.value < policy.upper_bound + 4 * policy.value_error
    assert policy.value > 1.1 * policy.uniform_value


@every_utility
def test_uniform_value_is_the_beta_binomial_mean(utility):
    def group(n):
        score = brute_force.SCORES[utility]
        return sum(stats.betabinom.pmf(s, n, 0.7, 2) * score(s, n - s) for s in range(n + 1))

    policy = solve_policy(5, 32, utility=utility, prior=Beta(0.7, 2))
    assert policy.uniform_value == pytest.approx(3 * group(6) + 2 * group(7))


def test_bound_holds_for_the_published_two_armed_bandit():
    successes = Utility(lambda s, f: s)
    policy = solve_policy(2, 60, utility=successes, prior=Beta(1, 1), min_group=0, max_group=60)
    assert policy.uniform_value == pytest.approx(30)
    assert 0.97 * 38.562343 < policy.value < 38.562343 < policy.upper_bound


def test_policy_is_exact_where_the_limits_leave_no_choice():
    policy = solve_policy(4, 8, utility="solved", prior=Beta(1, 1))
    assert policy.exact
    assert policy.value == policy.upper_bound == pytest.approx(4 * 2 / 3)
    assert policy.value_error == 0
