import numpy as np
import pytest

from adaroll_jax import Beta, solve_policy
from tests.solver.bamdp import brute_force

PRIOR = Beta(0.6, 0.9)


def test_value_is_the_sum_of_the_blocks_optima():
    # Groups of 3, 3, 3, 2 and 2 make blocks of 6, 5 and 2 rollouts.
    arguments = {"utility": "sum_advantage", "prior": PRIOR, "min_group": 1, "max_group": 6}
    policy = solve_policy(5, 13, **arguments, block_size=2)
    optima = [brute_force.optimum(*block, **arguments) for block in [(2, 6), (2, 5), (1, 2)]]
    assert policy.value == pytest.approx(sum(optima))
    assert policy.value == pytest.approx(
        brute_force.value_of_following(policy, "sum_advantage", PRIOR)
    )
    assert (policy.value_error, policy.exact, policy.block_size) == (0, False, 2)
    assert policy.upper_bound >= solve_policy(5, 13, **arguments, method="exact").value


def test_a_minimum_is_taken_over_all_the_blocks():
    policy = solve_policy(4, 14, utility="min_advantage", prior=PRIOR, block_size=2)
    followed = brute_force.value_of_following(policy, "min_advantage", PRIOR)
    assert 0 < policy.value_error < 0.02 * followed
    assert policy.value == pytest.approx(followed, abs=4 * policy.value_error)


def test_each_block_keeps_its_own_budget():
    policy = solve_policy(6, 48, block_size=2)
    for waves in (None, 4):
        sizes = policy.simulate(batches=50, waves=waves).sizes
        assert (sizes.reshape(50, 3, 2).sum(axis=-1) == 16).all()
        assert sizes.max() > 8


def test_a_wave_of_one_rollout_a_block_is_decided_exactly():
    policy = solve_policy(6, 48, utility="sum_advantage", block_size=2)
    for outcomes in np.random.default_rng(0).random((10, 6, 32)) < 0.4:
        sizes = brute_force.sizes_by_stepping(policy, outcomes, count=3)
        np.testing.assert_array_equal(sizes, policy.replay(outcomes))


def test_a_block_that_was_overspent_takes_nothing_from_the_total():
    policy = solve_policy(4, 32, block_size=2)
    assert policy.choose([0, 0, 0, 1], [18, 2, 2, 1], count=99).tolist() == [2] * 8
    assert sorted(policy.choose([0, 0, 0, 0], [20, 0, 2, 2], count=99))[:3] == [1, 1, 2]
