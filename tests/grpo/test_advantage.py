import jax
import numpy as np
import pytest

from adaroll_jax import advantages

every_kind = pytest.mark.parametrize("kind", ["grpo", "centered"])


@every_kind
@pytest.mark.parametrize("seed", range(5))
def test_equals_a_loop_over_shuffled_masked_groups(kind, seed):
    rng = np.random.default_rng(seed)
    group_id, rewards, valid = rng.integers(9, size=30), rng.normal(size=30), rng.random(30) < 0.8
    expected = np.zeros(30)
    for group in range(10):
        rows = valid & (group_id == group)
        if rows.sum() > 1:
            scale = rewards[rows].std(ddof=1) + 1e-6 if kind == "grpo" else 1
            expected[rows] = (rewards[rows] - rewards[rows].mean()) / scale
    jitted = jax.jit(advantages, static_argnums=(2, 3))
    np.testing.assert_allclose(jitted(rewards, group_id, 10, kind, valid), expected, atol=1e-4)


def test_a_lone_rollout_has_no_advantage():
    np.testing.assert_allclose(advantages([1, 0, 1], [0, 1, 1], 2), [0, -0.7071, 0.7071], atol=1e-4)


@every_kind
def test_equal_rewards_give_exactly_zero(kind):
    group_id = np.repeat(np.arange(15), np.arange(2, 17))
    assert not advantages(np.full(len(group_id), 0.1, np.float32), group_id, 15, kind).any()


@every_kind
def test_groups_come_from_ids_and_not_from_neighbours(kind):
    assert not advantages([1, 1, 1, 0, 0], [0, 0, 0, 1, 1], 2, kind).any()
    assert not advantages([1, 0, 1, 0], [0, 1, 0, 1], 2, kind).any()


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
        (([1, 0], [0], 1), "one shape"),
        (([1, 0], [0, 1], 1), "group_id"),
        (([1, 0], [0.0, 0.0], 1), "group_id"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        advantages(*arguments)
