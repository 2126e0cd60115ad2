import itertools

import numpy as np
import pytest

from adaroll_jax import Allocation
from adaroll_solver import TrainingSet
from adaroll_solver.allocation.knapsack import knapsack_sizes
from tests.solver.allocation.waves import InOrder, play


def test_reinforce_ada_goes_on_in_rounds_and_trains_on_a_balanced_few():
    streams = ["0101", "0000100001" + "0" * 6, "1" * 16, "0" * 15 + "1"]
    allocator = Allocation(strategy="reinforce_ada", batch_size=4, group_size=4).allocator()
    tally, (group_id, outcome, *_), _, feedback = play(
        allocator, InOrder(4), lambda q, n: int(streams[q][n]), slots=5
    )
    assert tally.sizes.tolist() == [4, 12, 16, 16]
    kept = feedback.weights
    assert np.bincount(group_id[kept]).tolist() == [4] * 4
    assert np.bincount(group_id[kept], outcome[kept]).tolist() == [2, 2, 4, 1]


@pytest.mark.parametrize(("mixed", "drawn"), [({0, 1, 2}, 3), ({1, 4, 5, 6}, 6), ({3}, 12)])
def test_dynamic_sampling_draws_until_the_batch_is_mixed(mixed, drawn):
    allocator = Allocation(strategy="dynamic_sampling", batch_size=3, group_size=4).allocator()
    played = play(allocator, InOrder(12), lambda q, n: (n if q in mixed else q) % 2, slots=5)
    assert played.tally.sizes.tolist() == [4] * drawn
    assert set(played.outcomes.group_id[played.feedback.weights]) == set(sorted(mixed)[:3])


@pytest.mark.parametrize("seed", range(5))
def test_knapsack_equals_brute_force(seed):
    p = np.random.default_rng(seed).uniform(0.02, 1, 4)

    def value(n):
        return ((1 - p ** np.array(n) - (1 - p) ** np.array(n)) * p * (1 - p) ** 2).sum()

    best = max(value(n) for n in itertools.product(range(2, 11), repeat=4) if sum(n) == 20)
    assert value(knapsack_sizes(p, 20, 2, 10)) == pytest.approx(best, rel=1e-12)


def test_knapsack_starts_even_and_then_gives_what_is_spare_to_the_unsolved():
    allocator = Allocation(strategy="knapsack", batch_size=4).allocator()
    state, sizes = None, []
    for step in (1, 2):
        tally, _, state, _ = play(
            allocator, InOrder(4), lambda q, n: [0, 1, n % 2, 0][q], state, step
        )
        sizes.append(tally.sizes.tolist())
    assert sizes == [[8, 8, 8, 8], [13, 2, 5, 12]]  # p = ½ claims ⌊ln 0.1 / ln ½⌋ = 3 beyond 2


def test_spo_standardises_against_the_tracker_as_it_stood_and_draws_by_spread():
    allocator = Allocation(strategy="spo", batch_size=20, group_size=1).allocator()
    questions, rng = TrainingSet(300), np.random.default_rng(0)
    rates, visits = np.repeat([0, 0.5, 1], 100), np.zeros(300)
    alpha, beta, state = np.full(300, 0.5), np.full(300, 0.5), None
    for step in range(1, 401):
        tally, outcomes, state, feedback = play(
            allocator, questions, lambda q, _: rng.random() < rates[q], state, step
        )
        asked, won = tally.questions, outcomes.success
        raw = won - alpha[asked] / (alpha + beta)[asked]
        expected = (raw - raw.mean()) / raw.std(ddof=1)
        np.testing.assert_allclose(
            (won - feedback.baselines) * feedback.weights, expected, atol=1e-6
        )
        alpha[asked], beta[asked] = 0.875 * alpha[asked] + won, 0.875 * beta[asked] + 1 - won
        visits[asked] += step > 200
        assert len(set(asked)) == 20
    never, sometimes, always = visits.reshape(3, -1).sum(axis=1)
    assert sometimes > 2 * max(never, always) > 0


def test_mopps_comes_to_ask_the_questions_nearest_a_half_in_ordinary_groups():
    allocator = Allocation(strategy="mopps", batch_size=8).allocator()
    rates, rng, state, shares = np.repeat([0, 0.5, 1, 1], 40), np.random.default_rng(0), None, []
    for step in range(1, 61):
        tally, _, state, feedback = play(
            allocator, TrainingSet(160), lambda q, _: rng.random() < rates[q], state, step
        )
        assert (tally.sizes.tolist(), feedback.baselines) == ([8] * 8, None)
        shares.append((rates[tally.questions] == 0.5).mean())
    assert np.mean(shares[:2]) < 0.5
    assert np.mean(shares[-20:]) > 0.9
