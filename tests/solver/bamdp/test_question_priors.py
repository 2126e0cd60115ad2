"""A prior for each question, against recursions over every outcome."""

import numpy as np
import pytest
from scipy import optimize

from adaroll_solver import Beta, Mixture, load_policy, solve_policy
from tests.solver.bamdp import brute_force

PRIORS = [Beta(0.3, 4), Mixture([1, 2], [Beta(9, 1), Beta(1, 1)]), Beta(2, 2), Beta(0.3, 4)]
LIMITS = {"min_group": 2, "max_group": 5}


@pytest.mark.parametrize("utility", ["mixed", "sum_advantage", "all_solved", "min_advantage"])
def test_the_figures_are_those_of_brute_force(utility):
    policy = solve_policy(4, 13, utility=utility, prior=PRIORS, **LIMITS)

    def any_question(state):
        owed = [j for j, x in enumerate(state) if sum(x) < 2]
        return owed[:1] or [j for j, x in enumerate(state) if sum(x) < 5]

    best = brute_force.expected_utility(4, 13, utility, PRIORS, any_question)
    followed = brute_force.value_of_following(policy, utility, PRIORS)
    equal = brute_force.value_of_equal_groups(4, 13, utility, PRIORS)
    assert policy.uniform_value == pytest.approx(equal, rel=1e-9)
    assert policy.value == pytest.approx(followed, rel=1e-9, abs=4 * policy.value_error)
    assert equal < 0.99 * best < followed <= policy.upper_bound * (1 + 1e-9)
    assert policy.exact == (utility in brute_force.MINIMA)
    if policy.exact:
        assert policy.upper_bound == pytest.approx(best, rel=1e-9)


def test_the_index_and_the_bound_are_those_of_each_questions_own_recursion():
    policy = solve_policy(4, 13, prior=PRIORS, **LIMITS)
    expected = [brute_force.index("mixed", prior, 5, 0, 2) for prior in PRIORS]
    np.testing.assert_allclose(policy.index[:, 0, 2], expected, rtol=1e-6)
    assert policy.choose([0] * 4, [2] * 4) == [np.argmax(expected)] == [2]

    def priced(price):
        values = [brute_force.priced_values("mixed", x, 2, 5, price)[0](0, 0) for x in PRIORS]
        return 13 * price + sum(values)

    least = optimize.minimize_scalar(priced, bracket=(-1, 1), method="golden").fun
    assert policy.upper_bound == pytest.approx(least, rel=1e-7)


def test_pairs_stand_for_betas():
    assert repr(solve_policy(8, 32, prior=(1, 3))) == repr(solve_policy(8, 32, prior=Beta(1, 3)))
    assert solve_policy(8, 32, prior=[(1, 3)] * 8).prior == Beta(1, 3)
    listed = solve_policy(2, 4, prior=np.array([[1, 3], [2, 5]])).prior
    assert list(listed) == [Beta(1, 3), Beta(2, 5)]


def test_a_saved_policy_keeps_its_priors(tmp_path):
    policy = solve_policy(4, 13, prior=PRIORS, **LIMITS)
    policy.save(tmp_path / "policy")
    loaded = load_policy(tmp_path / "policy")
    assert (list(loaded.prior), repr(loaded)) == (PRIORS, repr(policy))
    np.testing.assert_array_equal(loaded.index, policy.index)
    np.testing.assert_array_equal(loaded.simulate(waves=3).sizes, policy.simulate(waves=3).sizes)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: solve_policy(5, 20, prior=PRIORS), "4 priors, but batch_size is 5"),
        (lambda: solve_policy(4, 16, prior=[0.1, 0.2, 0.3, 0.4]), "prior must be"),
        (lambda: solve_policy(4, 16, prior=(0, 1)), "alpha"),
        (lambda: solve_policy(4, 16, prior=PRIORS, method="exact"), "one prior for all"),
        (lambda: solve_policy(4, 16, prior=PRIORS, block_size=2), "one prior for all"),
        (lambda: solve_policy(16, 2048, prior=[(1, n + 1) for n in range(16)]), "room for 12"),
        (lambda: solve_policy(4, 8, prior=PRIORS).choose([0] * 3, [0] * 3), r"shape \(4,\)"),
        (
            lambda: solve_policy(4, 8, prior=PRIORS).choose(
                [0] * 4, [0] * 4, history=np.ones((2, 4))
            ),
            "history cannot",
        ),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
