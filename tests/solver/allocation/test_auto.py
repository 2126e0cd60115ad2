"""The default rule, with no model."""

import functools
import math

import numpy as np
import pytest
from scipy import special

from adaroll_solver import Beta, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation import likeness, skipping
from adaroll_solver.allocation.auto import Auto
from adaroll_solver.allocation.recent import Recent
from adaroll_solver.bamdp import visits
from adaroll_solver.bamdp.visits import Costs, group_sizes
from tests.solver.allocation.test_until_solved import by_chance, steps

LONG, SHORT = [-1.0] * 40, [-0.5]  # the log-probabilities of every reply


def by_plain_recursion(prior, saturation, costs):
    """The best (value, size) at each (n, s, f), from memoised Python and a bisection."""
    a, b = prior.alpha, prior.beta

    @functools.cache
    def evidence(s, f):
        return special.beta(a + s, b + f) + special.beta(b + s, a + f)

    def worth(taught):
        return taught / (1 + saturation * taught)

    def solver(price):
        @functools.cache
        def best(n, s, f):
            spread, options = evidence(s + 1, f + 1) / evidence(s, f), [(0, 0)] * (n > 0)
            for k in (x for x in visits.SIZES.tolist() if n + x <= visits.LONGEST_VISIT):
                taught = k * spread * (1 - 1 / (prior.alpha + prior.beta + s + f + k))
                value = worth(n * spread + taught) - worth(n * spread)
                for j in range(k + 1):
                    chance = math.comb(k, j) * evidence(s + j, f + k - j)
                    value += chance / evidence(s, f) * best(n + k, s + j, f + k - j)[0]
                options.append((value - price * (costs.prompt + k * costs.rollout), k))
            return max(options)

        return best

    low, high = 0, 1
    for _ in range(24):
        price = (low + high) / 2
        low, high = (price, high) if solver(price)(0, 0, 0)[0] > 0 else (low, price)
    return solver(price)


@pytest.mark.parametrize(
    ("prior", "saturation", "costs"),
    [
        (Beta(0.35, 0.35), 0.05, Costs(0.1, 1)),
        (Beta(0.3, 1.7), 0.3, Costs(0.5, 1)),
        (Beta(2, 0.5), 8, Costs(20, 1)),
    ],
)
def test_the_sizes_are_those_of_a_plain_recursion(prior, saturation, costs):
    states = [(s + f, s, f) for s in range(17) for f in range(17 - s)]
    spent, *counts = np.transpose(states)
    best = by_plain_recursion(prior, saturation, costs)
    expected = [best(*state)[1] for state in states]
    assert group_sizes(prior, np.array(counts), spent, saturation, costs).tolist() == expected
    assert len(set(expected)) > 1


def rollouts_a_visit(rates, logprobs, count=60, **more):
    """For each of the rates, in a set so large that no question comes twice."""
    questions, allocator = TrainingSet(10**5, **more), Auto(batch_size=64, group_size=8)
    outcome, spent = by_chance(np.resize(rates, 10**5)), np.zeros(10**5)
    for played in steps(allocator, questions, outcome, count, logprobs=logprobs):
        assert played.tally.sizes.sum() == 512
        np.add.at(spent, played.tally.questions, played.tally.sizes)
    spent[questions.in_order(0, 64)] = 0  # the first step's groups are equal
    return [x[x > 0].mean() for x in spent.reshape(-1, len(rates)).T]


def test_long_replies_go_to_mixed_questions_and_no_more_to_hard_ones_than_to_easy_ones():
    never, _, _, _, hard, mixed, easy, always = rollouts_a_visit([0] * 4 + [0.2, 0.5, 0.8, 1], LONG)
    assert mixed > 2.5 * never
    assert (never, hard) == pytest.approx((always, easy), rel=0.08)


def test_short_replies_get_one_rollout_each_unless_the_prompt_costs_far_more():
    rates = [0.1, 0.3, 0.7, 0.9]
    assert rollouts_a_visit(rates, SHORT, 5, rollout_tokens=2, prompt_tokens=4) == [1] * 4
    assert min(rollouts_a_visit(rates, SHORT, 5, rollout_tokens=2, prompt_tokens=400)) > 4


@pytest.mark.parametrize(("size", "logprobs"), [(1, LONG), (5, LONG), (100, SHORT), (333, LONG)])
def test_questions_open_in_plain_grpos_order_and_a_step_keeps_to_one_epoch(size, logprobs):
    allocator, questions = Auto(batch_size=4, group_size=8), TrainingSet(size, seed=3)
    outcome = by_chance(np.random.default_rng(0).beta(0.4, 0.4, size))
    order, ends = [], []
    for tally, _, state, _ in steps(allocator, questions, outcome, 120, logprobs=logprobs):
        assert tally.sizes.sum() == 32
        order += tally.questions[state["spent"][: len(tally)] == tally.sizes].tolist()
        ends.append(int(state["opened"][0]))
    assert order == questions.in_order(0, ends[-1]).tolist()
    assert ends[-1] > 2 * size
    assert set(range(size, ends[-1], size)) - set(range(5)) <= set(ends)


def second_step(logprobs, reward=lambda success: success, rates=(0.1, 0.9), alike=None):
    """Its outcomes and advantages. `alike` is a likeness that has been measured."""
    allocator, questions = Auto(batch_size=128, group_size=8), TrainingSet(10**4)
    state, rng = allocator.init(questions), np.random.default_rng(0)
    if alike:
        state["likeness"] = 1e9 * np.array([1, alike])
    for step in (1, 2):
        state = allocator.plan(state, questions, tally := Tally(questions.size, step))
        group = tally.fill(tally.planned, 1024)
        won = 1.0 * (rng.random(1024) < np.take(rates, tally.questions[group], mode="wrap"))
        table = np.tile(logprobs, (1024, 1))
        outcomes = Outcomes(group, won, reward(won), np.ones(1024), table)
        state, feedback = allocator.update(state, questions, tally, outcomes)
    return outcomes, (outcomes.reward - feedback.baselines) * feedback.weights


def test_a_short_failure_is_charged_its_probability_and_a_long_one_its_baseline():
    for probability in (0.02, 0.3, 0.9):
        outcomes, advantages = second_step([math.log(probability)], alike=1)
        lost, won = (advantages[outcomes.success == x] for x in (0, 1))
        assert lost == pytest.approx(-probability * won.mean(), rel=0.01)
    outcomes, advantages = second_step(LONG)
    assert -0.5 < advantages[outcomes.success == 0].mean() < -0.15
    assert advantages[outcomes.success == 1].mean() > 0.15


def test_a_penalty_never_becomes_a_bonus_where_success_pays_less():
    def reward(won):
        return np.where(won, 0, np.where(np.arange(1024) % 50, 1, -1))

    confident, unsure = (second_step([x], reward, alike=1)[1] for x in (-0.1, -9))
    assert confident == pytest.approx(unsure)


@pytest.mark.parametrize(("flipped", "end"), [(0.3, 1.0), (0.4, 0.8)])
def test_a_label_with_two_thirds_of_the_rows_wins_outright(flipped, end):
    """One logit chooses between two answers. It rests where kept·(2 − p) = flipped·(1 + p)."""
    allocator, questions = Auto(batch_size=128, group_size=8), TrainingSet(10**5, rollout_tokens=1)
    state, rng, p, path = allocator.init(questions), np.random.default_rng(0), 0.5, []
    labels = rng.random(questions.size) >= flipped
    for step in range(1, 61):
        state = allocator.plan(state, questions, tally := Tally(questions.size, step))
        group, said = tally.fill(tally.planned, 1024), rng.random(1024) < p
        won = 1.0 * (said == labels[tally.questions[group]])
        logprobs = np.log(np.where(said, p, 1 - p))[:, None]
        outcomes = Outcomes(group, won, won, np.ones(1024), logprobs)
        state, feedback = allocator.update(state, questions, tally, outcomes)
        advantages = (won - feedback.baselines) * feedback.weights
        path.append(
            p := np.clip(p + 0.15 * np.mean(advantages * (said - p)) / p / (1 - p), 0, 0.98)
        )
    assert np.mean(path[35:]) == pytest.approx(end, abs=0.05)


@pytest.mark.parametrize("logprobs", [SHORT, LONG])
def test_a_rewards_scale_and_offset_change_no_advantage(logprobs):
    plain, other = (second_step(logprobs, x)[1] for x in (lambda x: x, lambda x: 70 * x - 2))
    assert other == pytest.approx(plain, abs=1e-9)


@pytest.mark.parametrize("rate", [0, 1])
def test_equal_rewards_teach_nothing_and_a_second_reward_does(rate):
    assert not second_step(LONG, rates=[rate])[1].any()
    tidy = np.random.default_rng(1).integers(2, size=1024)
    advantages = second_step(LONG, lambda success: success + 0.1 * tidy, [rate])[1]
    assert advantages[tidy == 0].mean() < -0.3 < 0.3 < advantages[tidy == 1].mean()


def test_dropping_expected_outcomes_nearly_halves_the_update_and_keeps_the_signal(monkeypatch):
    rates = np.random.default_rng(0).beta(0.35, 0.5, 10**4)

    def trained_and_quality():
        """With noise of one size in every reply, quality is the squared signal over the noise."""
        allocator, questions = Auto(batch_size=8, group_size=8), TrainingSet(len(rates))
        sums = np.zeros(3)
        for tally, outcomes, _, feedback in steps(
            allocator, questions, by_chance(rates), 60, logprobs=LONG
        ):
            advantages = (outcomes.reward - feedback.baselines) * feedback.weights
            assert (advantages * (outcomes.success - 0.5) >= 0).all()
            surprise = outcomes.reward - rates[tally.questions[outcomes.group_id]]
            chances, is_used = feedback.chances, advantages != 0
            noise = (advantages[is_used] ** 2 / chances[is_used]).sum()
            sums += chances[is_used].sum(), advantages @ surprise, noise
        return np.array([sums[0], sums[1] ** 2 / sums[2]])

    dropping = trained_and_quality()
    monkeypatch.setattr(skipping, "SMALL_ADVANTAGE", 0)
    trained, quality = dropping / trained_and_quality()
    assert trained < 0.6
    assert quality > 0.88


@pytest.mark.parametrize("logprobs", [SHORT, LONG])
def test_a_small_second_reward_is_still_learnt_where_failure_is_expected(logprobs):
    tidy = np.random.default_rng(1).random(1024) < 0.1
    outcomes, advantages = second_step(logprobs, lambda won: won + 0.02 * tidy, [0.01, 0.5])
    is_dead = (np.bincount(outcomes.group_id, outcomes.success) == 0)[outcomes.group_id]
    assert advantages[is_dead & ~tidy].mean() < 0 < advantages[is_dead & tidy].mean()


@pytest.mark.parametrize("logprobs", [SHORT, LONG])
def test_a_rare_large_penalty_does_not_make_every_success_look_expected(logprobs):
    is_fined = np.arange(1024) % 50 == 0
    outcomes, advantages = second_step(logprobs, lambda won: won - 3 * is_fined * (1 - won), [0.5])
    assert (advantages[outcomes.success == 1] > 0).mean() > 0.9


def test_a_question_with_no_grade_is_closed():
    allocator, questions = Auto(batch_size=8, group_size=8), TrainingSet(1000, rollout_tokens=99)
    graded = by_chance(np.full(1000, 0.5))
    played = steps(allocator, questions, lambda q, n: graded(q, n) if q % 2 else np.nan, 8)
    asked = np.concatenate([x.tally.questions for x in played])
    assert np.bincount(asked)[::2].max() == 1 < np.bincount(asked)[1::2].max()


@pytest.mark.parametrize("shared", [0.0, 0.3, 1.0])
def test_measuring_finds_the_share_that_right_replies_have_in_common(shared):
    rng, question = np.random.default_rng(0), np.arange(300).repeat(3)
    own, noise = rng.normal(size=(300, 128))[question], rng.normal(size=(900, 128))
    scores = (shared**0.5 * own + (1 - shared) ** 0.5 * noise) * rng.uniform(0.5, 2, (900, 1))
    scores[0], scores[3], scores[4] = np.nan, 0, 0
    count, total = likeness.measure(scores, question)
    assert (count, total / count) == (896, pytest.approx(shared, abs=0.02))


def test_measurements_outweigh_the_guess_from_the_entropy():
    def found(nats, measured=(0, 0)):
        recent = Recent(np.ones((3, 2)), np.array([1, nats]))
        return likeness.likeness(np.array(measured), recent, 1000)

    assert found(0) == 1 > found(2) > 0.1 > found(30)
    assert found(30, (400, 200)) == pytest.approx(0.5, abs=0.01)
    assert likeness.likeness(np.zeros(2), Recent.empty(), 1000) < 0.001
