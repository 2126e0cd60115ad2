import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from adaroll_jax import Beta, Mixture, Utility, solve_policy
from adaroll_solver.bamdp import lagrangian
from adaroll_solver.bamdp.priorities import Priorities
from adaroll_solver.bamdp.problem import make_problem
from tests.solver.bamdp import brute_force
from tests.solver.bamdp.brute_force import UTILITIES
from tests.solver.bamdp.problems import solved


@pytest.mark.parametrize("method", ["index", "exact"])
def test_what_is_owed_comes_first(method):
    policy = solved(3, 24, min_group=3, method=method)
    chosen = policy.choose([1, 0, 0], [0, 5, 0], pending=[0, 0, 2], count=3)
    assert sorted(chosen) == [0, 0, 2]


@pytest.mark.parametrize("method", ["index", "exact"])
def test_rollouts_go_to_the_group_without_a_gradient(method):
    policy = solved(3, 24, min_group=3, method=method)
    assert policy.choose([1, 0, 2], [2, 3, 1], count=4).tolist() == [1] * 4


def test_fewer_are_chosen_only_when_the_budget_runs_out():
    policy = solved(2, 16)
    assert len(policy.choose([1, 0], [5, 6], pending=[1, 1], count=5)) == 2
    assert policy.choose([4, 4], [4, 4]).shape == (0,)


def test_lowest_first_breaks_ties_by_the_chance_of_rising_and_goes_on_past_a_full_group():
    policy = solve_policy(4, 28, utility="min_advantage", prior=Beta(1, 1), max_group=9)
    assert policy.choose([0, 0, 1, 5], [6, 3, 1, 0]) == [1]
    assert policy.choose([0, 2, 1, 1], [9, 2, 1, 2]) == [2]


@pytest.mark.parametrize(
    ("utility", "block_size"), [*((name, None) for name in UTILITIES), ("mixed", 2), ("U1", 2)]
)
def test_any_schedule_spends_the_budget_within_the_limits(utility, block_size):
    rng = np.random.default_rng(0)
    policy = solved(9, 56, utility=utility, min_group=3, max_group=9, block_size=block_size)
    for _ in range(3):
        rates = rng.beta(0.4, 0.4, size=9)
        successes, failures, pending = np.zeros((3, 9), int)
        while len(chosen := policy.choose(successes, failures, pending, rng.integers(1, 12))):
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
        assert sizes.sum() == 56
        assert 3 <= sizes.min() <= sizes.max() <= 9


def test_priority_in_flight_is_the_mean_index_over_predicted_outcomes():
    prior = Beta(0.4, 0.7)
    problem = make_problem(4, 32, utility="sum_variance", prior=prior, min_group=2, max_group=12)
    indices = lagrangian.index(problem)

    def mean_index(s, f, k):
        won = np.arange(k + 1)
        return stats.betabinom.pmf(won, k, 0.4 + s, 0.7 + f) @ indices[s + won, f + k - won]

    states = np.array([state for state in np.ndindex(12, 12, 12) if 2 <= sum(state) < 12])
    order = Priorities(problem, indices).wait(*states.T).argsort()
    means = np.array([mean_index(*state) for state in states[order]])
    assert means[0] > 0 > means[-1]
    assert np.diff(means).max() < 1e-8


@pytest.mark.parametrize("utility", ["mixed", "min_advantage"])
def test_a_shared_history_acts_as_the_prior_that_it_leads_to(utility):
    plain = solve_policy(9, 56, utility=utility, prior=Beta(1, 1), max_group=9)
    informed = solve_policy(9, 56, utility=utility, prior=Beta(1.5, 7), max_group=9)
    s, f = np.random.default_rng(0).integers(0, 3, size=(2, 9))
    history = np.repeat([[0.6], [5.8]], 9, axis=1)  # rounds to 0.5 and 6
    chosen = plain.choose(s, f, count=30, history=history).tolist()
    assert (
        chosen == informed.choose(s, f, count=30).tolist() != plain.choose(s, f, count=30).tolist()
    )


def test_history_spares_the_question_that_has_never_been_solved():
    policy = solved(9, 56, max_group=9)
    history = np.full((2, 9), 2.0)
    history[:, 0] = 0, 500
    assert 0 in policy.choose([0] * 9, [2] * 9, count=20)
    assert 0 not in policy.choose([0] * 9, [2] * 9, count=20, history=history)


def test_the_public_index_is_the_price_at_which_going_on_pays():
    index = solve_policy(9, 56, prior=Beta(1, 2), max_group=9).index
    for state in [(0, 2), (3, 0), (0, 8)]:
        assert index[state] == pytest.approx(brute_force.index("mixed", Beta(1, 2), 9, *state))
    np.testing.assert_array_equal(np.isnan(index), np.indices((10, 10)).sum(axis=0) >= 9)


@pytest.mark.parametrize("block_size", [None, 2])
def test_a_smaller_last_batch_is_decided_as_by_a_policy_of_its_own(block_size):
    policy = solve_policy(9, 56, max_group=9, block_size=block_size)
    own = solve_policy(5, 31, max_group=9, method="index")  # 56·5/9 = 31.1
    outcomes = np.random.default_rng(0).random((5, 9)) < [[0], [0.1], [0.5], [0.5], [0.9]]
    successes, failures = np.zeros((2, 5), int)
    while len(wave := policy.choose(successes, failures, count=4)):
        for j in wave:
            (successes if outcomes[j, successes[j] + failures[j]] else failures)[j] += 1
    assert (successes + failures).tolist() == brute_force.sizes_by_stepping(
        own, outcomes, 4
    ).tolist()


def test_a_plot_goes_on_the_axes_that_are_given():
    policy, figure = solved(9, 56, max_group=9), Figure()
    (alone, unused), pair = figure.subplots(2, 2)
    assert policy.plot(ax=alone) is policy.plot(ax=pair) is figure
    assert not unused.has_data()
    lattice, sizes, _ = policy.plot().axes
    for drawn in (alone, pair[0]):
        np.testing.assert_array_equal(drawn.images[0].get_array(), lattice.images[0].get_array())
    policy.plot(ax=(None, unused))
    for drawn in (unused, pair[1]):
        np.testing.assert_array_equal(drawn.lines[0].get_xydata(), sizes.lines[0].get_xydata())


def test_the_papers_names():
    names = "min_variance min_advantage solved all_solved sum_variance sum_advantage"
    for number, name in enumerate(names.split(), start=1):
        paper, named = (solve_policy(2, 16, utility=x) for x in (f"U{number}", name))
        assert repr(paper) == repr(named)


@pytest.mark.parametrize(("name", "combine"), [("sum_advantage", "sum"), ("min_advantage", "min")])
def test_a_users_utility_solves_as_the_named_one(name, combine):
    own = solve_policy(16, 128, utility=Utility(lambda s, f: s * f / (s + f), combine))
    assert own.value == solve_policy(16, 128, utility=name).value


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: solve_policy(4, 7), "raise the budget to 8"),
        (lambda: solve_policy(4, 33, max_group=8), "lower the budget to 32"),
        (lambda: solve_policy(0, 8), "batch_size"),
        (lambda: solve_policy(10**9, 10**10), "batch_size must be at most"),
        (lambda: solve_policy(4, 32.5), "budget"),
        (lambda: solve_policy(4, 4000), "max_group must be at most 512"),
        (lambda: solve_policy(4, 32, block_size=0), "block_size"),
        (lambda: solve_policy(4, 32, block_size=5), "block_size must be at most"),
        (lambda: solve_policy(4, 32, block_size=2, method="index"), "method cannot be"),
        (lambda: solve_policy(4, 32, method="lowest_first"), "method for a sum utility"),
        (lambda: solve_policy(4, 32, utility="mxed"), "Did you mean 'mixed'"),
        (lambda: solve_policy(4, 32, utility=lambda s, f: s), r"write Utility\(function\)"),
        (lambda: solve_policy(4, 32, utility=Utility(lambda s, f: s / f)), "must be finite"),
        (lambda: solve_policy(4, 32, utility=Utility(lambda s, f: s * np.nan)), "but is nan"),
        (lambda: solve_policy(4, 32, utility=Utility(lambda s, f: min(s, f))), "on arrays"),
        (lambda: solve_policy(4, 32, utility=Utility(lambda s, f: s[99])), "IndexError"),
        (lambda: solved(2, 16).replay(["01" * 8] * 2), "a list of rewards"),
        (lambda: solve_policy(4, 32, prior=(1, 1, 1)), "prior must be"),
        (lambda: Utility(np.add, combine="max"), "combine must be one of sum, min"),
        (lambda: Beta(0, 1), "alpha"),
        (lambda: Beta(1, float("nan")), "beta"),
        (lambda: Mixture([1, -1], [Beta(1, 1), Beta(2, 2)]), "weights"),
        (lambda: Mixture([0], [Beta(1, 1)]), "weights"),
        (lambda: Mixture([1], [Beta(1, 1), Beta(2, 2)]), r"weights must have shape \(2,\)"),
        (lambda: Mixture([1], [0.5]), "betas"),
        (lambda: solved(2, 16).choose([0], [0, 0]), "successes"),
        (lambda: solved(2, 16).choose([0, 0], [-1, 0]), "failures"),
        (lambda: solved(2, 16).choose([0, 0], [0, 0], [0.5, 0]), "pending"),
        (lambda: solved(2, 16).choose([9, 0], [0, 9]), "budget = 16"),
        (lambda: solved(2, 16).choose([0, 0], [0, 0], history=[1, 1]), "history"),
        (lambda: solved(2, 16).choose([9], [0]), "budget = 8"),
        (lambda: solved(2, 16).choose([0] * 3, [0] * 3), r"shape \(2,\)"),
        (lambda: solved(2, 16).plot(ax=Figure()), "ax must be"),
        (lambda: solved(2, 16).replay([[0, 1], [0, 0]]), r"outcomes\[1\]\[2\]"),
        (lambda: solved(2, 16).replay([[0, 1] * 8, [0, 0.5] * 8]), r"outcomes\[1\]\[1\]"),
        (lambda: solved(2, 16).replay([0, 1]), "a list of rewards for each question"),
        (lambda: solved(2, 16).simulate([0.5, 1.5]), "pass_rates"),
        (lambda: solved(2, 16).simulate([]), "pass_rates"),
        (lambda: solved(2, 16).simulate(waves=0), "waves"),
        (lambda: solved(2, 16).simulate(batches=10**9), "batches must be at most"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
