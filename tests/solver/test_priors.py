import numpy as np
import pytest
from scipy import stats

from adaroll_jax import Beta, Mixture, fit_prior, solve_policy
from adaroll_solver.priors import as_rows
from tests.solver.bamdp import brute_force

TWO_HUMPS = Mixture([3, 1], [Beta(2, 12), Beta(9, 2)])


def test_a_mixtures_chance_is_a_ratio_of_likelihoods():
    expected = [[brute_force.chance(TWO_HUMPS, s, f) for f in range(9)] for s in range(9)]
    np.testing.assert_allclose(TWO_HUMPS.success_chance(*np.indices((9, 9))), expected)
    assert TWO_HUMPS.weights == (0.75, 0.25)


def test_a_component_of_weight_0_plays_no_part():
    lone = Mixture([0, 1], [Beta(5, 1), Beta(0.4, 0.6)])
    assert (
        solve_policy(16, 128, prior=lone).value == solve_policy(16, 128, prior=Beta(0.4, 0.6)).value
    )


@pytest.mark.parametrize("prior", [TWO_HUMPS, Beta(0.4, 0.6)], ids=str)
def test_draws_come_from_the_posterior(prior):
    rates = prior.draw(np.random.default_rng(0), np.full(50_000, 2), np.full(50_000, 1))
    for power in (1, 2):
        moment = brute_force.likelihood(prior, 2 + power, 1) / brute_force.likelihood(prior, 2, 1)
        assert (rates**power).mean() == pytest.approx(moment, abs=0.005)


def test_the_fit_is_scipys_maximum():
    rng = np.random.default_rng(0)
    successes = rng.binomial(12, rng.beta(0.4, 0.9, size=400))
    fitted = fit_prior(successes, 12)
    ranges = {"n": (12, 12), "a": (0.05, 5), "b": (0.05, 5)}
    reference = stats.fit(stats.betabinom, successes, ranges).params
    assert (fitted.alpha, fitted.beta) == pytest.approx((reference.a, reference.b), rel=1e-2)
    assert fit_prior(np.append(successes, 0), [12] * 400 + [0]) == fitted


def test_the_fit_is_not_biased_by_adaptive_stopping():
    groups = solve_policy(128, 1024, utility="solved").simulate(
        np.random.default_rng(0).beta(0.8, 1.6, size=100_000), batches=150
    )
    fitted = fit_prior(groups.successes.ravel(), groups.sizes.ravel())
    assert (fitted.alpha, fitted.beta) == pytest.approx((0.8, 1.6), rel=0.06)
    assert groups.successes.sum() / groups.sizes.sum() < 0.75 * 0.8 / 2.4


def test_a_mixture_is_recovered():
    rng = np.random.default_rng(0)
    rates = np.append(rng.beta(2, 12, size=15_000), rng.beta(9, 2, size=5000))
    fitted = fit_prior(rng.binomial(40, rates), 40, components=2)
    np.testing.assert_allclose(as_rows(fitted), as_rows(TWO_HUMPS), rtol=0.12)


@pytest.mark.parametrize("successes", [0, 4, 8])
@pytest.mark.parametrize("components", [1, 2])
def test_counts_that_are_all_alike_give_a_usable_prior(successes, components):
    prior = fit_prior([successes] * 50, 8, components=components)
    assert prior.success_chance(0, 0) == pytest.approx(successes / 8, abs=1e-3)
    assert solve_policy(16, 128, prior=prior).simulate([0.5], batches=2).sizes.sum() == 256


@pytest.mark.parametrize(
    ("successes", "attempts", "cause"),
    [
        ([1, -1], [2, 2], "successes must hold whole numbers"),
        ([0.5, 0.25], 8, "successes must hold whole numbers"),
        ([1, np.nan], 8, "successes"),
        ([], [], "successes"),
        ([1, 1], [2, 2, 2], r"attempts must have shape \(2,\)"),
        ([1, 3], [2, 2], r"not 3 of 2 at \[1\]"),
        ([0, 1], 1, "attempts must hold a count above 1"),
    ],
)
def test_bad_counts_are_named(successes, attempts, cause):
    with pytest.raises(ValueError, match=cause):
        fit_prior(successes, attempts)
