"""Prompts that are opened on demand, and the tokens that they all share."""

import jax
import numpy as np
import pytest

from adaroll_jax import Tally
from adaroll_jax.sampling.engine import Request
from adaroll_jax.sampling.prompts import PromptSet
from adaroll_jax.sampling.scheduler import schedule
from tests.models import sample
from tests.sampling.test_sampler import check_against_whole_sequences

SHARED = [0, 5, 7, 8, 9, 4, 4, 6, 12]


def random_prompts(sizes, start=()):
    rng = np.random.default_rng(0)
    return [
        [*start, number + 3, *rng.integers(3, 20, size=n).tolist()]
        for number, n in enumerate(sizes)
    ]


@pytest.fixture
def computed(plain, monkeypatch):
    """Grows by the distinct rows of each prefill."""
    prefill, computed = plain.programs.prefill, []

    def watched(params, prompts, shared):
        computed.extend({tuple(x[:n]) for x, n in zip(*prompts[:2], strict=True)})
        return prefill(params, prompts, shared)

    monkeypatch.setattr(plain.programs, "prefill", watched)
    return computed


@pytest.mark.parametrize(
    ("prompts", "shared"),
    [
        ([[*SHARED, 3, 4], [*SHARED, 5]], 9),
        ([[*SHARED, 3, 4], SHARED], 8),  # a prompt's last token is its own
        ([[*SHARED[:7], 3, 4], SHARED], 0),
        ([SHARED], 8),
    ],
)
def test_what_prompts_share(prompts, shared):
    assert PromptSet.of(prompts).shared == shared


@pytest.mark.parametrize("start", [[], SHARED], ids=["nothing shared", "a shared start"])
def test_a_small_cache_computes_each_prompt_once_and_equals_whole_sequences(
    llama, llama_folder, plain, computed, start
):
    params = llama[1]
    prompts = random_prompts([2, 0, 5, 9, 1, 40, 3, 20, 2], start)  # the pages must widen
    _, rollouts = sample(plain, params, prompts, np.array([1, 3, 1, 1, 2, 1, 5, 1, 1]), room=2)
    assert sorted(computed) == sorted(tuple(ids[len(start) : -1]) for ids in prompts)
    check_against_whole_sequences(rollouts, prompts, llama_folder)


def test_prompts_of_unplanned_groups_are_computed_a_pass_ahead_and_kept_for_a_retry(
    llama, llama_folder, plain, computed
):
    params = llama[1]
    prompts = random_prompts([3, 1, 4, 2] * 4)
    turns = iter([[0, 1], [0, 2], [0, 3], [4], [0, 5], [6]])
    tally = Tally(16)
    tally.open(np.arange(16))
    request = Request(params, PromptSet.of(prompts), jax.random.key(0), tally, room=2, in_flight=2)
    rollouts = schedule(plain, request, lambda _, count: next(turns, []) if count == 2 else [])
    assert tally.sizes[:8].tolist() == [4, 1, 1, 1, 1, 1, 1, 0]
    assert sorted(computed) == sorted(tuple(ids[:-1]) for ids in prompts[:8])
    check_against_whole_sequences(rollouts, prompts, llama_folder)


def test_groups_open_as_outcomes_arrive_and_a_dropped_prompt_comes_back(
    llama, llama_folder, plain, computed
):
    params = llama[1]
    prompts = random_prompts([4, 2, 6, 3, 5])
    questions = iter([4, 2, 0, 3])

    def choose(tally, count):
        if count < plain.capacity:
            return []
        if (question := next(questions, None)) is not None:
            return tally.open([question])
        return tally.fill(2, count)

    key, known = jax.random.key(0), PromptSet.of(prompts)
    rollouts = schedule(plain, Request(params, known, key, Tally(5), room=2), choose)
    asked = [prompts[question] for question in (4, 2, 0, 3)]
    assert computed.count(tuple(prompts[4][:-1])) == 2
    assert tuple(prompts[1][:-1]) not in computed
    check_against_whole_sequences(rollouts, asked, llama_folder)
    np.testing.assert_array_equal(rollouts.tokens, sample(plain, params, asked, 2)[1].tokens)
