"""`Curriculum`, on questions whose pass rates are known."""

import copy
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from adaroll_solver import Curriculum, solve_policy

EPOCH = 8  # rollouts for each question


def run_epoch(curriculum, rates, rng):
    steps = round(EPOCH * curriculum.num_questions / curriculum.budget)
    return [curriculum.step(lambda x: rng.random(len(x)) < rates[x]) for _ in range(steps)]


def asked(batches):
    return np.concatenate([batch.questions for batch in batches])


@pytest.mark.parametrize("prompt_tokens", [0, 300], ids=["singles", "groups"])
def test_the_expected_gradient_is_the_true_one_weighted_by_each_questions_share(prompt_tokens):
    """With a logit for each question's pass rate p, ∇ log π = reward − p and ∇p = p(1 − p)."""
    rates, rng = np.array([0.1, 0.4, 0.5, 0.7, 0.95, 0.2, 0.3, 0.6]), np.random.default_rng(0)
    curriculum = Curriculum(8, 6, focus=2, prompt_tokens=prompt_tokens, rollout_tokens=10)
    sizes = set()
    for _ in range(4):  # from beliefs that are wrong in different ways
        expected = np.zeros(8)
        for rewards in map(np.array, itertools.product([0, 1], repeat=6)):
            batch = copy.deepcopy(curriculum).step(lambda _, rewards=rewards: rewards)
            p = rates[batch.questions]
            chance = np.where(rewards, p, 1 - p).prod()
            expected += (
                chance * np.bincount(batch.questions, batch.advantages * (rewards - p), 8) / 6
            )
        counts = np.bincount(batch.questions, minlength=8)
        np.testing.assert_allclose(expected, counts / 6 * rates * (1 - rates), atol=1e-12)
        sizes |= set(counts)
        curriculum.step(lambda x: rng.random(len(x)) < rates[x])
    assert (max(sizes) > 2) == bool(prompt_tokens)


def test_under_the_default_focus_a_success_weighs_more_on_a_hard_question():
    rates, rng = np.array([0.05, 0.9] * 3), np.random.default_rng(0)
    curriculum = Curriculum(6, 6)
    for _ in range(20):
        curriculum.step(lambda x: rng.random(len(x)) < rates[x])

    def advantages(rewards):
        return copy.deepcopy(curriculum).step(lambda _: rewards)

    weights = []
    for others in rng.integers(2, size=(2, 6)):
        for own in range(6):
            won, lost = (advantages(np.where(np.arange(6) == own, x, others)) for x in (1, 0))
            weights.append((rates[won.questions[own]], (won.advantages - lost.advantages)[own]))
    rate, weight = np.array(weights).T
    assert weight.min() > 0
    assert weight[rate < 0.5].mean() > 2 * weight[rate > 0.5].mean()


def test_no_question_starves():
    rates, rng = np.repeat([0, 0.5, 1], 200), np.random.default_rng(0)
    curriculum = Curriculum(600, 200, focus=8)
    for _ in range(4):
        batches = run_epoch(curriculum, rates, rng) + run_epoch(curriculum, rates, rng)
        visits = np.bincount(asked(batches), minlength=600)
        assert visits.min() >= 1
    assert visits[rates == 0.5].mean() > 5 * visits[rates != 0.5].mean()


def test_questions_that_become_solvable_regain_their_share_within_three_epochs():
    rates, rng = np.repeat([0, 0.5, 0, 1], 250), np.random.default_rng(0)
    curriculum = Curriculum(1000, 250, focus=3)

    def against_those_always_in_play():
        shares = np.bincount(asked(run_epoch(curriculum, rates, rng)) // 250)
        return shares[0] / shares[1]

    assert [against_those_always_in_play() for _ in range(8)][-1] < 0.15
    rates[:250] = 0.5
    assert [against_those_always_in_play() for _ in range(3)][-1] > 0.9


def test_real_pass_rates_give_half_as_much_variance_again_and_a_fair_accuracy(pass_rates):
    from adaroll_jax.data.files.pass_counts import read_pass_counts

    files = sorted(pass_rates.glob("*.csv"))
    assert len(files) == 4
    for file in files:
        rng = np.random.default_rng(0)
        rates = rng.choice(np.divide(*read_pass_counts(str(file))), 4000, replace=False)
        curriculum, variance = Curriculum(4000, 1000, focus=3), rates * (1 - rates)
        *_, third = (run_epoch(curriculum, rates, rng) for _ in range(3))
        assert variance[asked(third)].mean() > 1.5 * variance.mean()
        assert third[-1].metrics["accuracy"] == pytest.approx(rates.mean(), abs=0.04)
        assert np.mean((curriculum.pass_rates - rates) ** 2) < 0.025


def test_the_prior_and_the_shares_come_to_describe_the_whole_set():
    rng = np.random.default_rng(0)
    rates, curriculum = (
        rng.beta(0.4, 1.6, 50_000),
        Curriculum(50_000, 512, prompt_tokens=400, rollout_tokens=10),
    )
    for _ in range(60):
        metrics = curriculum.step(lambda x: rng.random(len(x)) < rates[x]).metrics
    np.testing.assert_allclose(metrics["prior"][0][1:], [0.4, 1.6], rtol=0.35)
    assert metrics["accuracy"] == pytest.approx(0.2, abs=0.03)
    assert metrics["unseen"] > 0.7
    assert sum(metrics[x] for x in ("solved", "hopeless", "in_play", "unseen")) == pytest.approx(1)


def test_accuracy_follows_a_learning_model_from_a_few_large_groups():
    rng = np.random.default_rng(0)
    curriculum, errors = Curriculum(50_000, 64, prompt_tokens=30, rollout_tokens=15), []
    for mean in np.linspace(0.05, 0.7, 40):
        rates = rng.beta(mean, 1 - mean, 50_000)
        errors.append(
            curriculum.step(lambda x, p=rates: rng.random(64) < p[x]).metrics["accuracy"] - mean
        )
    assert np.abs(errors[2:]).mean() < 0.08


def test_the_metrics_hold_still_while_the_policy_does():
    rates, rng, curriculum = (
        np.repeat([0, 0, 0, 0, 0.5], 600),
        np.random.default_rng(0),
        Curriculum(3000, 512),
    )
    for epoch in range(4):
        for batch in run_epoch(curriculum, rates, rng) * (epoch > 0):
            assert batch.metrics["accuracy"] == pytest.approx(0.1, abs=0.05)
            assert batch.metrics["hopeless"] == pytest.approx(0.8, abs=0.1)


def test_questions_that_are_never_graded_do_not_take_the_budget():
    curriculum, rewards = Curriculum(1000, 200), np.repeat([np.nan, 0, 1], [50, 475, 475])
    batches = [curriculum.step(rewards.take) for _ in range(150)]
    assert 0 < (asked(batches[100:]) < 50).mean() < 0.05


def test_longer_prompts_get_larger_groups():
    def size(prompt_tokens):
        curriculum = Curriculum(10_000, 240, prompt_tokens=prompt_tokens, rollout_tokens=100)
        return 240 / len(set(curriculum.step(np.zeros_like).questions))

    assert size(5) == 1
    assert 1 < size(400) < size(2000) < size(20_000)


@pytest.mark.parametrize("questions", [1, 7])
def test_a_budget_larger_than_the_training_set(questions):
    rates, rng = np.linspace(0.5, 1, questions), np.random.default_rng(0)
    curriculum = Curriculum(questions, 1000)
    for _ in range(5):
        batch = curriculum.step(lambda x: rng.random(len(x)) < rates[x])
        assert batch.questions.shape == batch.rewards.shape == batch.advantages.shape == (1000,)
        assert set(batch.questions) == set(range(questions))
    np.testing.assert_allclose(curriculum.pass_rates, rates, atol=0.2)


def test_an_ungraded_rollout_has_no_advantage_and_teaches_nothing():
    curriculum = Curriculum(50, 10)
    before = curriculum.pass_rates
    assert not curriculum.step(lambda x: np.full(10, np.nan)).advantages.any()
    np.testing.assert_array_equal(curriculum.pass_rates, before)
    batch = curriculum.step(lambda x: jnp.array([1, np.nan] * 5, jnp.bfloat16))
    assert (batch.advantages != 0).tolist() == [True, False] * 5


@pytest.mark.parametrize(
    ("rewards", "cause"),
    [
        ([1] * 9, r"roll_out's result must have shape \(10,\), not \(9,\)"),
        ([[1] * 10], r"not \(1, 10\)"),
        ([1, [0, 1]], "a regular array"),
        ([1] * 9 + [0.5], r"whole numbers from 0 to 1, or NaN, not 0.5 at \[9\]"),
        ([-1] * 10, "not -1 at"),
        ([np.inf] * 10, "not inf"),
        (["1"] * 10, "not .'1'"),
        ([1] * 9 + [None], "None"),
        (None, "not be None"),
    ],
)
def test_bad_rewards_are_named_and_change_nothing(rewards, cause):
    curriculum = Curriculum(30, 10)
    curriculum.step(lambda x: x % 2)
    twin = copy.deepcopy(curriculum)
    with pytest.raises(ValueError, match=cause):
        curriculum.step(lambda _: rewards)
    np.testing.assert_array_equal(curriculum.pass_rates, twin.pass_rates)
    np.testing.assert_equal(*(vars(x.step(lambda q: q % 2)) for x in (curriculum, twin)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"num_questions": 0}, "num_questions"),
        ({"num_questions": 10**9}, "num_questions"),
        ({"budget": 2.5}, "budget"),
        ({"seed": -1}, "seed"),
        ({"focus": np.nan}, "focus"),
        ({"prompt_tokens": 5}, "given together"),
        ({"prompt_tokens": [5, 5], "rollout_tokens": 9}, "prompt_tokens"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Curriculum(**{"num_questions": 9, "budget": 4} | arguments)


def test_a_saved_curriculum_goes_on_exactly(tmp_path):
    curriculum = Curriculum(40, 16, 3, focus=2, prompt_tokens=np.arange(40) * 9, rollout_tokens=7)
    for _ in range(4):
        curriculum.step(lambda x: x % 3 == 0)
    curriculum.save(tmp_path / "beliefs")
    loaded = Curriculum.load(tmp_path / "beliefs")
    for _ in range(4):
        np.testing.assert_equal(*(vars(x.step(lambda q: q % 2)) for x in (curriculum, loaded)))


def test_other_files_are_refused(tmp_path):
    Curriculum(40, 16).save(tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-200])
    solve_policy(2, 8).save(tmp_path / "policy")
    for name in ("cut", "policy"):
        with pytest.raises(ValueError, match=f"{name}.* curriculum"):
            Curriculum.load(tmp_path / name)
