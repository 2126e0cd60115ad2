import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from adaroll_jax import Objective, Optimizer
from adaroll_jax.grpo.update import Update
from adaroll_jax.runs.checkpoints import Checkpoints
from adaroll_jax.runs.state import State
from adaroll_jax.sampling.distribution import TokenDistribution
from tests.grpo import naive
from tests.models import WORDS, load, load_reference, write_model

DISTRIBUTION = TokenDistribution(len(WORDS), naive.TEMPERATURE)


def test_steps_equal_those_of_torchs_adamw(llama_folder, tmp_path):
    model, params = load(llama_folder)
    objective = Objective(kl=0.5)
    settings = Optimizer(learning_rate=3e-3, warmup_steps=2, weight_decay=0.5, max_grad_norm=0.5)
    update = Update(model.network, DISTRIBUTION, objective, settings)
    learner = update.init(params)
    policy, reference = load_reference(llama_folder), load_reference(llama_folder)
    adamw = torch.optim.AdamW(policy.parameters(), weight_decay=0.5)

    for seed, rate in enumerate([1e-3, 2e-3, 3e-3, 3e-3]):
        batch = naive.random_batch([7, 1, 2, 6], seed)
        learner, metrics = update.step(learner, batch)
        adamw.zero_grad()
        naive.loss(policy, reference, batch, objective).backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
        adamw.param_groups[0]["lr"] = rate
        adamw.step()
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    expected = naive.as_params(policy.named_parameters(), model.network, tmp_path)
    chex.assert_trees_all_close(learner.params, expected, atol=1e-4)


def test_a_gradient_that_is_not_finite_changes_nothing(llama_folder):
    model, params = load(llama_folder)
    update = Update(model.network, DISTRIBUTION, Objective(), Optimizer(learning_rate=0.1))
    learner = update.init(params)
    before = jax.tree.map(np.array, learner)
    batch = naive.random_batch([7, 1, 2, 6])
    batch.rewards[0] = np.inf
    learner, metrics = update.step(learner, batch)
    assert not np.isfinite(metrics["grad_norm"])
    chex.assert_trees_all_equal(learner, before)


def test_small_updates_add_up_on_bfloat16_weights_across_a_resume(tmp_path):
    model, params = load(write_model(tmp_path / "model", dtype=torch.bfloat16), dtype="bfloat16")
    params["final_norm"]["scale"] = jnp.ones_like(params["final_norm"]["scale"])
    # With no advantage anywhere, decay alone moves a weight of 1.0, by −1e-6 a step.
    settings = Optimizer(learning_rate=1e-6, weight_decay=1.0)
    update = Update(model.network, DISTRIBUTION, Objective(), settings)
    batch = naive.random_batch([2, 2, 2, 2])._replace(rewards=np.ones(8))

    learner = update.init(params)
    for step in range(1, 101):
        learner, _ = update.step(learner, batch)
        if step == 50:
            with Checkpoints(tmp_path / "checkpoints", keep=1) as checkpoints:
                checkpoints.save(State(step, learner, {}))
                learner = checkpoints.restore(State(0, update.learner_shapes, {})).learner

    np.testing.assert_allclose(learner.params["final_norm"]["scale"], 0.9999, atol=3e-6)
    moments = [optax.tree.get(learner.optimizer, name) for name in ("mu", "nu")]
    assert {x.dtype.name for x in jax.tree.leaves([learner.params, moments])} == {"float32"}


@pytest.mark.parametrize("name", ["grpo", "tic_grpo"])
def test_later_updates_divide_by_the_weights_that_sampled(llama_folder, name):
    model, params = load(llama_folder)
    batch, policy = naive.random_batch([7, 1, 2, 6]), load_reference(llama_folder)
    for row, mask in enumerate(batch.mask):
        batch.logprobs[row, mask] = naive.logprobs(policy, batch, row).detach()

    def after(batch, updates, steps):
        optimizer = Optimizer(learning_rate=1e-3, updates=updates)
        update = Update(model.network, DISTRIBUTION, Objective(name=name), optimizer)
        learner = update.init(jax.tree.map(jnp.copy, params))
        for _ in range(steps):
            learner = update.apply(learner, update.gradient(learner.params, None, batch)[1])[0]
        return (learner if steps else update.step(learner, batch)[0]).params

    # A rollout's ratio ignores the sampler's log-probabilities, and so their rounding.
    given = batch._replace(logprobs=batch.logprobs + (name == "tic_grpo"))
    chex.assert_trees_all_close(after(given, 3, 0), after(batch, 1, 3), atol=2e-5)
