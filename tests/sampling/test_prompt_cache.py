"""Prompts that are opened on demand, and the tokens that they all share."""

import dataclasses

import numpy as np
import pytest

from adaroll_jax import Data, Tally
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.data.question import Question
from adaroll_jax.rewards.protocol import TrainerState
from adaroll_jax.sampling.prompts import PromptShape
from adaroll_jax.sampling.sampler import Plan, Sampler
from adaroll_jax.tasks.task import Task
from tests.models import engine_of, sample
from tests.sampling.test_sampler import check_against_whole_sequences

SHARED = [0, 5, 7, 8, 9, 4, 4, 6, 12]


def random_prompts(sizes, start=()):
    rng = np.random.default_rng(0)
    return [
        [*start, number + 3, *rng.integers(3, 20, size=n).tolist()]
        for number, n in enumerate(sizes)
    ]


def planned(llama, programs, prompts, plan):
    """The sequences that a `Sampler` gives for a task with these prompts."""
    model, params = llama
    task = Task.of_all([Question("hi", "", "")] * len(prompts), model.tokenizer, Data())
    task = dataclasses.replace(task, prompts=prompts)
    engine = engine_of(programs, PromptShape.of(prompts))
    sampler = Sampler(model, programs.settings, engine.sizes, Reuse(), engine=engine)
    return [x.sequences[0] for x in sampler.sample(params, task, plan, TrainerState(0, 1)).rollouts]


@pytest.fixture
def computed(plain, monkeypatch):
    """Grows by the rows of each prefill."""
    prefill, computed = plain.prefill, []

    def watched(params, tokens, at, count, earlier):
        computed.extend(tuple(x[:n].tolist()) for x, n in zip(tokens, count, strict=True) if n)
        return prefill(params, tokens, at, count, earlier)

    monkeypatch.setattr(plain, "prefill", watched)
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
    assert PromptShape.of(prompts).shared == tuple(SHARED[:shared])


@pytest.mark.parametrize("start", [[], SHARED], ids=["nothing shared", "a shared start"])
def test_each_prompt_is_computed_once_and_equals_whole_sequences(
    llama, llama_folder, plain, computed, start
):
    params = llama[1]
    prompts = random_prompts([2, 0, 5, 9, 1, 40, 3, 20, 2], start)
    rollouts = sample(plain, params, prompts, [1, 3, 1, 1, 2, 1, 5, 1, 1])
    own = [start, *(ids[len(start) : -1] for ids in prompts)]
    assert sorted(computed) == sorted(map(tuple, filter(None, own)))
    check_against_whole_sequences(rollouts.sequences, llama_folder)


def test_prompts_of_unplanned_groups_are_computed_a_pass_ahead_and_kept_for_a_retry(
    llama, llama_folder, plain, computed
):
    prompts = random_prompts([3, 1, 4, 2] * 4)
    turns = iter([[0, 1], [0, 2], [0, 3], [4], [0, 5], [6]])
    tally = Tally(16)
    tally.open(np.arange(16))

    def choose(_, count):
        return next(turns, []) if count == 2 else []

    plan = Plan(tally, choose, (0, 0, 0), cached_prompts=3, in_flight=2)
    sequences = planned(llama, plain, prompts, plan)
    assert tally.sizes[:8].tolist() == [4, 1, 1, 1, 1, 1, 1, 0]
    assert sorted(computed) == sorted(tuple(ids[:-1]) for ids in prompts[: len(computed)])
    assert tuple(prompts[2][:-1]) in computed[:2]  # in the first pass, before it was asked
    check_against_whole_sequences(sequences, llama_folder)


def test_groups_open_as_outcomes_arrive_and_a_dropped_prompt_comes_back(
    llama, llama_folder, plain, computed
):
    params = llama[1]
    prompts = random_prompts([4, 2, 6, 3, 5])
    questions = iter([4, 2, 0, 3])

    def choose(tally, count):
        if count < plain.settings.slots:
            return []
        if (question := next(questions, None)) is not None:
            return tally.open([question])
        return tally.fill(2, count)

    sequences = planned(llama, plain, prompts, Plan(Tally(5), choose, (0, 0, 0), cached_prompts=2))
    asked = [prompts[question] for question in (4, 2, 0, 3)]
    assert computed.count(tuple(prompts[4][:-1])) == 2
    assert tuple(prompts[1][:-1]) not in computed
    check_against_whole_sequences(sequences, llama_folder)
    expected = sample(plain, params, asked, 2).sequences
    assert [x.all_tokens() for x in sequences] == [x.all_tokens() for x in expected]


def test_a_prompt_may_belong_to_a_planned_group_and_to_an_unplanned_one(llama, llama_folder, plain):
    tally = Tally(1)
    tally.open([0, 0], [2, 0])
    plan = Plan(tally, lambda tally, count: tally.fill(tally.planned, count), (0, 0, 0), 2)
    sequences = planned(llama, plain, random_prompts([3]), plan)
    assert len(sequences) == 2
    check_against_whole_sequences(sequences, llama_folder)
