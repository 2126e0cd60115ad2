"""Sampling until solved, with no model."""

import collections

import numpy as np
import pytest

from adaroll_solver import Beta, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation.recent import free_entropies
from adaroll_solver.allocation.until_solved import UntilSolved, fitted_prior
from adaroll_solver.bamdp.stopping import MOST_ATTEMPTS, attempts_worth_making
from tests.solver.allocation.waves import play


def steps(allocator, questions, outcome, count, state=None, **more):
    for step in range(1, count + 1):
        played = play(allocator, questions, outcome, state, step, **more)
        state = played.state
        yield played


def by_chance(rates, seed=0):
    rng = np.random.default_rng(seed)
    return lambda question, _: rng.random() < rates[question]


@pytest.mark.parametrize("seed", range(20))
def test_the_solved_limit_is_the_best_of_all_limits(seed):
    rng = np.random.default_rng(seed)
    a, b, prompt, rollout = np.exp(rng.uniform([-2, -2, -1, 0], [2, 2, 5, 3]))

    def worth_a_token(limit):
        reached, worth, cost = 1, 0, prompt
        for failures in range(limit):
            chance = a / (a + b + failures)
            worth += reached * chance * ((b + failures) / (a + b + failures + 1)) ** 0.75
            cost += reached * rollout
            reached *= 1 - chance
        return worth / cost

    best = max(map(worth_a_token, range(1, MOST_ATTEMPTS + 1)))
    assert worth_a_token(attempts_worth_making(Beta(a, b), prompt, rollout)) == pytest.approx(best)


def test_dearer_prompts_are_asked_for_longer():
    limits = [attempts_worth_making(Beta(0.5, 1), prompt, 8) for prompt in (0, 8, 64, 512)]
    assert limits == sorted(set(limits))


@pytest.mark.parametrize("slots", [None, 3])
@pytest.mark.parametrize("waves", [1, 4])
def test_each_question_ends_at_its_first_success_or_the_limit_whatever_the_steps(waves, slots):
    first_success = np.random.default_rng(0).integers(1, 9, 1000)
    questions, asked = TrainingSet(1000, seed=3), collections.Counter()

    def outcome(question, _):
        asked[question] += 1
        return asked[question] == first_success[question]

    allocator = UntilSolved(batch_size=4, group_size=4, waves=waves, give_up_after=5)
    played = list(steps(allocator, questions, outcome, 20, slots=slots))
    assert {x.tally.sizes.sum() for x in played} == {16}
    assert set(asked) == set(questions.in_order(0, len(asked)))
    last = played[-1].state
    unfinished = set(last["carried"][last["failures"] > 0])
    assert unfinished == {x for x, count in asked.items() if count != min(first_success[x], 5)}


def test_a_step_stays_full_when_the_limit_falls_below_a_carried_question():
    allocator, questions = UntilSolved(batch_size=2, group_size=2, waves=1), TrainingSet(50)
    state = allocator.init(questions)
    state["carried"][:2], state["failures"][:2] = [7, 8], MOST_ATTEMPTS - 1
    tally = play(allocator, questions, lambda *_: 0, state).tally
    assert (tally.sizes.tolist(), tally.questions.tolist()) == (
        [1] * 4,
        [*questions.in_order(0, 4)],
    )


def test_an_ungraded_rollout_ends_its_question():
    allocator = UntilSolved(batch_size=2, group_size=4, give_up_after=4)
    for played in steps(allocator, TrainingSet(50), lambda *_: np.nan, 2):
        assert played.tally.sizes.tolist() == [1] * 8
        assert not played.state["failures"].any()


def test_a_questions_weight_is_the_slope_of_the_sum_of_pass_at_k_over_k():
    """Its rollouts each add ∇p, and with one wave the budget cuts every question short."""
    rates, limit = np.array([0.05, 0.3, 0.8]), 4
    allocator = UntilSolved(batch_size=64, group_size=8, waves=1, give_up_after=limit)
    played = list(steps(allocator, TrainingSet(3), by_chance(rates), 60))
    rollouts = sum(np.bincount(x.tally.questions, x.tally.sizes) for x in played)

    def objective(p):
        return sum((1 - (1 - p) ** k) / k for k in range(1, limit + 1))

    slopes = (objective(rates + 1e-6) - objective(rates)) / 1e-6
    assert rollouts / (played[-1].state["opened"] / 3) == pytest.approx(slopes, rel=0.03)


def test_the_prior_follows_the_model():
    rng, questions = np.random.default_rng(0), TrainingSet(5000)
    allocator, state = UntilSolved(batch_size=128, group_size=8, give_up_after=8), None
    for a, b in [(0.5, 2), (3, 2)]:
        *_, last = steps(allocator, questions, by_chance(rng.beta(a, b, 5000)), 5, state)
        prior = fitted_prior(state := last.state)
        chances = [x.success_chance(0, np.arange(4)) for x in (prior, Beta(a, b))]
        assert chances[0] == pytest.approx(chances[1], abs=0.05)


@pytest.mark.parametrize("right_replies", [1, 20, 10**9])
@pytest.mark.parametrize("group_size", [1, 8])
def test_free_entropy_is_that_of_the_right_replies(right_replies, group_size):
    rng = np.random.default_rng(0)
    rates, group = rng.beta(0.8, 1.2, 2000), np.arange(2000).repeat(group_size)
    success = 1.0 * (rng.random(len(group)) < rates[group])
    logprobs = np.where(success, np.log(rates[group] / right_replies), -50)[:, None]
    found = free_entropies(Outcomes(group, success, success, np.ones(len(group)), logprobs))
    assert found.mean() == pytest.approx(np.log(right_replies), abs=0.1)


def second_step(allocator, logprobs, reward=lambda success: success):
    """Its rollouts and feedback, when a question succeeds half of the time."""
    questions, outcome = TrainingSet(100), by_chance(np.full(100, 0.5))
    state = allocator.init(questions)
    for step in (1, 2):
        tally, outcomes, *_ = play(allocator, questions, outcome, state, step, logprobs=logprobs)
        outcomes = outcomes._replace(reward=reward(outcomes.success))
        planned = allocator.plan(state, questions, Tally(100, step))
        state, feedback = allocator.update(planned, questions, tally, outcomes)
    return outcomes, feedback


@pytest.mark.parametrize(("nats", "baseline"), [(0.1, 0), (4.7, 0.25), (200, 0.5)])
def test_the_baseline_rises_to_the_pass_rate_with_the_free_entropy(nats, baseline):
    allocator = UntilSolved(batch_size=128, group_size=8)
    outcomes, feedback = second_step(allocator, [-nats / 2] * 2)
    assert feedback.baselines.mean() == pytest.approx(baseline, abs=0.04)
    assert (feedback.chances[outcomes.success == 0] > 0).all() == (baseline > 0)


def test_a_rewards_scale_and_offset_change_only_the_size_of_the_advantages():
    allocator = UntilSolved(batch_size=8, group_size=8)
    (plain, feedback), (other, scaled) = (
        second_step(allocator, [-3.0], reward) for reward in (lambda x: x, lambda x: 7 * x - 2)
    )
    assert other.reward - scaled.baselines == pytest.approx(7 * (plain.reward - feedback.baselines))
    assert scaled.chances == pytest.approx(feedback.chances)
