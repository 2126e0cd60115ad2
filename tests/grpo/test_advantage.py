import jax
import numpy as np
import pytest

from adaroll_jax import advantages
from adaroll_solver.advantage import ADVANTAGES
from tests.grpo import formulas

every_kind = pytest.mark.parametrize("kind", ADVANTAGES)
# The Kalman filter starts from 0, so by its formula equal rewards have an advantage.
zero_on_ties = pytest.mark.parametrize("kind", [kind for kind in ADVANTAGES if kind != "kalman"])
jitted = jax.jit(advantages, static_argnums=(2, 3))


@every_kind
def test_equals_a_loop_over_shuffled_masked_groups(kind):
    rng = np.random.default_rng(0)
    for trial in range(10):
        group_id, valid = rng.integers(9, size=40), rng.random(40) < 0.8
        binary = trial % 2 or kind == "multi_scale"
        rewards = rng.integers(2, size=40) * 1.0 if binary else rng.normal(1, size=40)
        expected = formulas.advantages(kind, rewards, group_id, valid)
        found = jitted(rewards, group_id, 10, kind, valid)
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


def test_kalman_depends_on_the_order():
    found = jitted(np.array([0, 0, 0, 1, 1, 0, 0, 0]), np.repeat([0, 1], 4), 2, "kalman")
    np.testing.assert_allclose(found, [0, 0, 0, 14.99, 0.10, -7.05, -5.75, -4.97], atol=0.006)


def test_multi_scale_holds_in_a_large_group():
    # A lone success has √(t − 1) in every subgroup of t.
    found = jitted(np.arange(512) == 7, np.zeros(512, int), 1, "multi_scale")
    assert found[7] == pytest.approx(np.sqrt(np.arange(1, 512)).mean(), rel=1e-3)


def test_a_lone_rollout_has_no_advantage():
    np.testing.assert_allclose(advantages([1, 0, 1], [0, 1, 1], 2), [0, -0.7071, 0.7071], atol=1e-4)


@zero_on_ties
def test_equal_rewards_give_exactly_zero(kind):
    group_id = np.repeat(np.arange(15), np.arange(2, 17))
    assert not jitted(np.full(len(group_id), 0.1, np.float32), group_id, 15, kind).any()


def test_groups_come_from_ids_and_not_from_neighbours():
    assert not advantages([1, 1, 1, 0, 0], [0, 0, 0, 1, 1], 2).any()
    assert not advantages([1, 0, 1, 0], [0, 1, 0, 1], 2).any()


def test_shuffling_rows_only_shuffles_the_result():
    rng = np.random.default_rng(0)
    rewards, group_id, order = (
        rng.integers(2, size=20),
        rng.integers(4, size=20),
        rng.permutation(20),
    )
    shuffled = advantages(rewards[order], group_id[order], 4)
    np.testing.assert_allclose(shuffled, advantages(rewards, group_id, 4)[order], atol=1e-6)


def test_a_missing_reward_is_masked_and_not_scored_zero():
    assert not advantages([1, 1, np.nan], [0, 0, 0], 1).any()
    assert not advantages([1, 1, 0], [0, 0, 0], 1, valid=[True, True, False]).any()
    assert advantages([1, 0, np.nan], [0, 0, 0], 1, "centered").tolist() == [0.5, -0.5, 0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1, 0], [0, 0], 1, "grop"), "Did you mean 'grpo'"),
        (([1, 0, 2], [0, 0, 0], 1, "multi_scale"), "at most two values"),
        (([1, 0], [0], 1), "one shape"),
        (([1, 0], [0, 1], 1), "group_id"),
        (([1, 0], [0.0, 0.0], 1), "group_id"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        advantages(*arguments)
