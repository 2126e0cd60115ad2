"""The default rule around a sampler of one's own."""

import numpy as np
import pytest

from adaroll_solver import AutoAllocation, Curriculum, Sampled

RATES = np.random.default_rng(0).beta(0.3, 0.3, 5000)


def sampler(step, **parts):
    rng = np.random.default_rng(step)

    def roll_out(questions):
        won = rng.random(len(questions)) < RATES[questions]
        return Sampled(won, **{name: won * 0 + x for name, x in parts.items()}) if parts else won

    return roll_out


def spread_of_the_asked(**parts):
    allocation = AutoAllocation(5000, 250)
    asked = [allocation.step(sampler(step, **parts)).questions for step in range(12)]
    return (RATES * (1 - RATES))[asked[4:]].mean() / (RATES * (1 - RATES)).mean()


def test_it_goes_by_the_log_probabilities_or_else_by_the_lengths():
    assert spread_of_the_asked() > 1.4
    assert spread_of_the_asked(tokens=2, logprob=-60.0) > 1.4
    assert spread_of_the_asked(tokens=2) == pytest.approx(1, abs=0.08)
    assert spread_of_the_asked(tokens=500, logprob=-0.7) == pytest.approx(1, abs=0.08)


def test_a_saved_one_goes_on_exactly_and_is_no_curriculum(tmp_path):
    unbroken = AutoAllocation(5000, 64, seed=2, prompt_tokens=np.arange(5000) % 90)
    for step in range(3):
        unbroken.step(sampler(step))
    unbroken.save(tmp_path / "saved")
    loaded = AutoAllocation.load(tmp_path / "saved")
    for step in range(3, 6):
        np.testing.assert_equal(*(vars(x.step(sampler(step))) for x in (unbroken, loaded)))
    with pytest.raises(ValueError, match="not a saved curriculum"):
        Curriculum.load(tmp_path / "saved")


def test_the_advantage_follows_the_whole_reward():
    reward = np.resize([-3, -1, np.nan, -2], 64)
    batch = AutoAllocation(5000, 64).step(lambda _: Sampled(np.zeros(64), reward))
    assert (np.sign(batch.advantages[:3]) == [-1, 1, 0]).all()


@pytest.mark.parametrize(
    ("parts", "cause"),
    [({"logprob": 0.5}, "logprob"), ({"reward": np.inf}, "reward"), ({"tokens": -1}, "tokens")],
)
def test_a_bad_part_is_named_and_changes_nothing(parts, cause):
    allocation = AutoAllocation(5000, 16)
    with pytest.raises(ValueError, match=cause):
        allocation.step(sampler(0, **parts))
    assert (allocation.steps, set(allocation.pass_rates)) == (0, {0.5})


@pytest.mark.parametrize("success", [0, 1])
@pytest.mark.parametrize("spread", [1e-16, 1e-4])
def test_rewards_that_hardly_differ_give_no_large_advantage(success, spread):
    allocation, rng = AutoAllocation(64, 128), np.random.default_rng(0)
    for level in (0.1, 0.6, 0.6):
        sampled = Sampled(np.full(128, success), success + level + spread * rng.random(128))
        advantages = allocation.step(lambda _, x=sampled: x).advantages
        assert np.abs(advantages).max() <= (4 if spread > 1e-8 else 0)


def test_a_single_rollout_a_step_is_refused():
    with pytest.raises(ValueError, match="2 rollouts a step"):
        AutoAllocation(5, 1)
