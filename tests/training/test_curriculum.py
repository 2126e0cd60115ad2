"""The curriculum inside the trainer."""

import itertools

import chex
import jax
import numpy as np
import optax
import pytest
import torch

from adaroll_jax import Objective, Tally, TrainingSet, train
from adaroll_solver import Feedback, Outcomes
from adaroll_solver.allocation.curriculum import CurriculumAllocator
from tests.grpo import naive
from tests.grpo.naive import Batch
from tests.grpo.test_loss import gradient_of
from tests.models import load_reference
from tests.quick_runs import quick_config, untimed, without_checkpoints
from tests.training.test_trainer import start, take_step

CURRICULUM = ["Allocation.strategy = 'curriculum'", "Objective.skip_below = 0.5"]


def test_the_updates_expected_gradient_is_the_weighted_gradient_of_the_pass_rates(
    llama, llama_folder, tmp_path
):
    """Over every outcome of a step of three one-token rollouts, from a vocabulary of three."""
    (model, params), reference = llama, load_reference(llama_folder)
    prompts, right = naive.PROMPTS[:2], np.array([0, 2])
    logits = [reference(torch.tensor([ids])).logits[0, -1, :3] for ids in prompts]
    chances = (torch.stack(logits) / naive.TEMPERATURE).softmax(-1)

    allocator, questions, tally = (
        CurriculumAllocator(batch_size=3, group_size=1),
        TrainingSet(2),
        Tally(2),
    )
    state = allocator.plan(allocator.init(questions), questions, tally)
    group_id = allocator.choose(state, questions, tally, 3)
    asked = tally.questions[group_id]
    assert sorted(np.bincount(asked)) == [1, 2]
    chances[asked, right[asked]].mean().neg().backward()
    gradients = [(name, weight.grad) for name, weight in reference.named_parameters()]

    objective = Objective(name="dr_grpo")
    gradient = gradient_of(model.network, objective, 4, vocab_size=3)
    opened = [prompts[x] for x in tally.questions]
    expected = jax.tree.map(np.zeros_like, params)
    for tokens in map(np.array, itertools.product(range(3), repeat=3)):
        rewards, chance = 1.0 * (tokens == right[asked]), chances.detach().numpy()[asked, tokens]
        outcomes = Outcomes(group_id, rewards, rewards, np.ones(3))
        baselines = allocator.update(state, questions, tally, outcomes)[1].baselines
        rows = tokens[:, None], np.ones((3, 1), bool), np.log(chance)[:, None]
        batch = Batch(opened, group_id, *rows, rewards, np.ones(3, bool), baselines=baselines)
        found = gradient(params, None, batch.minibatch(objective))[1]
        expected = optax.tree.add_scale(expected, chance.prod(), found)
    wanted = naive.as_params(gradients, model.network, tmp_path)
    assert max(abs(x).max() for x in jax.tree.leaves(wanted)) > 0.01
    chex.assert_trees_all_close(expected, wanted, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("advantage", [-2, -0.5, -0.3, 0, 0.05, 0.49])
def test_skipping_keeps_an_advantages_mean(advantage):
    """The last rollout has the largest advantage, 2, so those below 0.5 may be skipped."""
    rewards, ones = np.append(np.full(1000, advantage), 2), np.ones((1001, 1), bool)
    batch = Batch([[5]] * 1001, np.arange(1001), 1 * ones, ones, 0.0 * ones, rewards, ones[:, 0])
    credit, draws = naive.credit_of(Objective(skip_below=0.25)), (np.arange(1001) + 0.5) / 1000
    experience = credit(batch.rollouts(), Feedback(np.zeros(1001)), draws, batch.shapes())
    kept = np.array([example.advantage for example in experience.minibatches[0][:-1]])
    assert kept.mean() == pytest.approx(advantage, abs=1e-6)
    assert (kept != 0).mean() == pytest.approx(min(abs(advantage) / 0.5, 1))


def test_it_learns_what_is_hopeless_skips_rollouts_and_compiles_once(
    llama_folder, tmp_path, compilations
):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(f'{{"question": "{n}+0", "answer": {n}}}\n' for n in range(10, 90)))
    changes = (
        f"Data.source = '{rows}'",
        "Sampling.slots = 8",
        "Allocation.focus = 3",
        "Objective.skip_below = 1",
    )
    trainer, state = start(llama_folder, *CURRICULUM, *changes)
    state, _, _ = take_step(trainer, state)
    compilations.clear()
    log = []
    for _ in range(60):
        state, metrics, _ = take_step(trainer, state)
        log.append(metrics)
    # A step with more prompts takes the next size of the two programs that prefill.
    assert sum("backend_compile" in event for event in compilations) <= 2
    assert all(sum(row["group_sizes"]) == 32 for row in log)
    assert sum(row["trained_tokens"] for row in log) < 0.9 * sum(row["tokens"] for row in log)
    # Half of the questions are never earned, and the rest half of the time.
    assert np.mean([row["reward"] for row in log[-20:]]) > 0.38
    assert metrics["accuracy"] == pytest.approx(0.25, abs=0.07)
    assert metrics["hopeless"] == pytest.approx(0.5, abs=0.12)
    assert max(row["logprob_gap"] for row in log) < 1e-5


@pytest.mark.parametrize("strategy", ["curriculum", "spo", "mopps"])
def test_a_run_resumes_exactly(llama_folder, tmp_path, scripted, strategy):
    def run(folder, steps):
        changes = (
            f"Allocation.strategy = '{strategy}'",
            f"Run.steps = {steps}",
            "Run.eval_every = 0",
            "Run.checkpoint_every = 0",
        )
        return train(quick_config(llama_folder, *CURRICULUM, *changes), tmp_path / folder)

    run("broken", 2)
    with without_checkpoints():
        resumed, unbroken = run("broken", 4), run("unbroken", 4)
    assert untimed(resumed) == untimed(unbroken)
    # Outcomes on chosen questions say nothing fair of the whole set, unless beliefs correct them.
    assert (unbroken.metrics[-1]["accuracy"] is None) == (strategy != "curriculum")
