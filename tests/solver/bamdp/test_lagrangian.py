import numpy as np
import pytest
from scipy import optimize

from adaroll_jax import Beta, solve_policy
from adaroll_solver.bamdp import lagrangian
from adaroll_solver.bamdp.problem import make_problem
from tests.solver.bamdp import brute_force

pytestmark = pytest.mark.usefixtures("optimised")

every_sum = pytest.mark.parametrize("utility", brute_force.SCORES)


@every_sum
@pytest.mark.parametrize(("max_group", "stride"), [(9, 1), (60, 601)])
def test_index_is_the_highest_price_at_which_going_on_pays(utility, max_group, stride):
    # At 60 there are more states than prices in a sweep.
    prior = Beta(0.42, 0.6)
    problem = make_problem(50, 400, utility=utility, prior=prior, min_group=2, max_group=max_group)
    indices = lagrangian.index(problem)
    states = [(s, n - s) for n in range(2, max_group) for s in range(n + 1)][::stride]
    expected = [brute_force.index(utility, prior, max_group, *state) for state in states]
    np.testing.assert_allclose([indices[state] for state in states], expected, rtol=1e-6, atol=1e-9)


@every_sum
def test_plain_bound_is_the_least_priced_value_and_the_opening_tightens_it(utility, monkeypatch):
    prior = Beta(0.42, 0.6)
    problem = make_problem(6, 30, utility=utility, prior=prior, min_group=2, max_group=9)

    def priced(price):
        value, _ = brute_force.priced_values(utility, prior, 2, 9, price)
        return 30 * price + 6 * value(0, 0)

    least = optimize.minimize_scalar(priced, bracket=(-1, 1), method="golden").fun
    indices = lagrangian.index(problem)
    assert lagrangian.bound(problem, indices) < least
    monkeypatch.setattr(lagrangian, "LARGEST_OPENED_BATCH", 0)
    assert lagrangian.bound(problem, indices) == pytest.approx(least, rel=1e-7)


@pytest.mark.parametrize("utility", ["mixed", "solved", "sum_variance", "sum_advantage"])
@pytest.mark.parametrize(
    ("prior", "batch_size", "share"),
    [(Beta(0.36, 0.5), 16, 0.97), (Beta(0.5, 0.5), 128, 0.995), (Beta(0.36, 0.5), 1024, 0.995)],
    ids=str,
)
def test_policy_nears_its_bound_and_beats_uniform(utility, prior, batch_size, share):
    policy = solve_policy(batch_size, 8 * batch_size, utility=utility, prior=prior)
    assert share * policy.upper_bound <= policy.value <= policy.upper_bound
    assert policy.value > 1.05 * policy.uniform_value
