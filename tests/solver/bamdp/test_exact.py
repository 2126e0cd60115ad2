import csv
import itertools
from pathlib import Path

import numpy as np
import pytest

from adaroll_jax import Beta, Utility, solve_policy
from adaroll_solver.bamdp.joint_states import JointStates, count_states
from adaroll_solver.bamdp.problem import make_problem
from tests.solver.bamdp import brute_force
from tests.solver.bamdp.problems import CASES, optimum, random_problem

REFERENCE = list(
    csv.DictReader((Path(__file__).parent / "exact_values.csv").read_text().splitlines())
)


def problem(batch_size, budget, min_group, max_group):
    limits = {"min_group": min_group, "max_group": max_group}
    return make_problem(batch_size, budget, utility="mixed", prior=Beta(1, 1), **limits)


@pytest.mark.parametrize("method", ["auto", "exact"])
def test_reference_values(method):
    assert len(REFERENCE) == 36
    # "auto" solves a sum of these sizes exactly, so only its minima take another path.
    for row in (x for x in REFERENCE if method == "exact" or x["utility"] in brute_force.MINIMA):
        limits = {
            name: int(row[name]) for name in ("batch_size", "budget", "min_group", "max_group")
        }
        prior = Beta(float(row["alpha"]), float(row["beta"]))
        policy = solve_policy(**limits, utility=row["utility"], prior=prior, method=method)
        assert (policy.exact, policy.value_error) == (True, 0), row
        assert policy.value == policy.upper_bound == pytest.approx(float(row["value"]), rel=1e-7)


@pytest.mark.parametrize(("budget", "best"), [(10, 6.021786), (30, 18.919868), (60, 38.562343)])
def test_two_armed_bandit(budget, best):
    bandit = {"utility": Utility(lambda s, f: s), "prior": Beta(1, 1), "min_group": 0}
    policy = solve_policy(2, budget, **bandit, max_group=budget)
    assert policy.method == "exact"
    assert policy.value == pytest.approx(best, rel=1e-7)
    by_index = solve_policy(2, budget, **bandit, max_group=budget, method="index")
    assert 0.97 * best < by_index.value < best < by_index.upper_bound


@pytest.mark.parametrize("case", CASES)
def test_value_is_the_optimum_and_choose_earns_it(case):
    arguments = random_problem(case)
    policy = solve_policy(**arguments, block_size=arguments["batch_size"])
    followed = brute_force.value_of_following(policy, arguments["utility"], arguments["prior"])
    assert (policy.method, policy.exact) == ("exact", True)
    assert policy.value == pytest.approx(optimum(case), rel=1e-9)
    assert policy.value == pytest.approx(followed, rel=1e-9)


@pytest.mark.parametrize("method", ["auto", "exact"])
@pytest.mark.parametrize(("utility", "sizes"), [("U2", [4, 12]), ("min_advantage_std", [6, 10])])
def test_the_papers_example(utility, sizes, method):
    limits = {"min_group": 1, "max_group": 16}
    policy = solve_policy(2, 16, utility=utility, prior=Beta(1, 1), **limits, method=method)
    assert policy.replay([[0, 1] * 8, [0] * 9 + [1] + [0] * 6]).tolist() == sizes


def test_more_questions_than_a_byte_has_bits():
    arguments = {"utility": "sum_advantage", "prior": Beta(0.7, 1.2), "min_group": 0}
    policy = solve_policy(10, 5, **arguments, max_group=3)
    assert policy.method == "exact"
    # Five rollouts reach at most five questions.
    assert policy.value == pytest.approx(brute_force.optimum(5, 5, **arguments, max_group=3))
    followed = brute_force.value_of_following(policy, "sum_advantage", arguments["prior"])
    assert policy.value == pytest.approx(followed)


def test_states_are_numbered_in_order_with_no_gap():
    small = problem(3, 10, min_group=1, max_group=5)
    states = JointStates.of(small)
    every = itertools.combinations_with_replacement(range(len(states.extra)), 3)
    falling = np.array(sorted(state[::-1] for state in every))
    for layer, size in enumerate(states.layer_sizes):
        expected = falling[states.extra[falling].sum(axis=1) == layer]
        np.testing.assert_array_equal(states.cells(layer, np.arange(size)), expected)
        np.testing.assert_array_equal(states.number(expected), np.arange(size))
    assert count_states(small) == states.layer_sizes.sum()


@pytest.mark.parametrize(
    ("batch_size", "budget", "size"),
    [(8, 64, r"3\.74e\+11"), (128, 1024, "at least 1e12"), (4096, 65536, "at least 1e44")],
)
def test_an_exact_solution_past_the_limit_is_refused_with_its_size(batch_size, budget, size):
    for request in ({"block_size": batch_size}, {"method": "exact"}):
        with pytest.raises(ValueError, match=f"has {size} states. The limit is"):
            solve_policy(batch_size, budget, **request)


@pytest.mark.parametrize(
    ("arguments", "method", "exact"),
    [
        ({"batch_size": 2, "budget": 16}, "exact", True),
        ({"batch_size": 8, "budget": 64}, "index", False),
        ({"batch_size": 8, "budget": 64, "utility": "U2"}, "lowest_first", True),
        ({"batch_size": 2, "budget": 16, "utility": "U1"}, "exact", True),
        ({"batch_size": 8, "budget": 64, "utility": "U1"}, "lowest_first", False),
        ({"batch_size": 8, "budget": 64, "block_size": 2}, "blocks", False),
        ({"batch_size": 500, "budget": 1000, "block_size": 500}, "uniform", True),
        ({"batch_size": 1, "budget": 9}, "uniform", True),
    ],
)
def test_the_method_is_picked_by_cost_and_named(arguments, method, exact):
    policy = solve_policy(**arguments)
    assert (policy.method, policy.exact) == (method, exact)
    assert method in repr(policy)
    assert ("proven optimal" in repr(policy)) == exact
