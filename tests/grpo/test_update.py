import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers

from adaroll_jax import Objective, Optimizer
from adaroll_jax.grpo.optimizer import learning_rates
from adaroll_jax.grpo.update import Update
from adaroll_jax.runs.checkpoints import Checkpoints, RunState
from adaroll_jax.sampling.distribution import TokenDistribution
from tests.grpo import naive
from tests.models import WORDS, load, load_reference, write_model
from tests.quick_runs import REUSE

DISTRIBUTION = TokenDistribution(len(WORDS), naive.TEMPERATURE)


def update_of(model, objective, optimizer):
    """In micro-batches of the size that tests/grpo/test_loss.py compiles."""
    optimizer = dataclasses.replace(optimizer, micro_batch=3)
    return Update(model.network, DISTRIBUTION, objective, optimizer, reuse=REUSE)


def test_steps_equal_those_of_torchs_adamw(llama, llama_folder, tmp_path):
    model, params = llama[0], llama[0].load_params()
    objective = Objective(kl=0.3)
    settings = Optimizer(learning_rate=3e-3, warmup_steps=2, weight_decay=0.5, max_grad_norm=0.5)
    update = update_of(model, objective, settings)
    learner = update.descent.init(params)
    policy, reference = load_reference(llama_folder), load_reference(llama_folder)
    adamw = torch.optim.AdamW(policy.parameters(), weight_decay=0.5)

    for seed, rate in enumerate([1e-3, 2e-3, 3e-3, 3e-3]):
        batch = naive.random_batch([7, 1, 2, 6], seed)
        learner, metrics, *_ = update.learn(learner, batch.experience())
        adamw.zero_grad()
        naive.loss(policy, reference, batch, objective).backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
        adamw.param_groups[0]["lr"] = rate
        adamw.step()
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    expected = naive.as_params(policy.named_parameters(), model.network, tmp_path)
    chex.assert_trees_all_close(learner.params, expected, atol=1e-4)


def test_a_gradient_that_is_not_finite_changes_nothing(llama):
    model, params = llama[0], llama[0].load_params()
    update = update_of(model, Objective(), Optimizer(learning_rate=0.1))
    learner = update.descent.init(params)
    before = jax.tree.map(np.array, learner)
    batch = naive.random_batch([7, 1, 2, 6])
    batch.rewards[0] = np.inf
    learner, metrics, *_ = update.learn(learner, batch.experience())
    assert not np.isfinite(metrics["grad_norm"])
    chex.assert_trees_all_equal(learner, before)


def test_small_updates_add_up_on_bfloat16_weights_across_a_resume(tmp_path):
    model, params = load(write_model(tmp_path / "model", dtype=torch.bfloat16), dtype="bfloat16")
    params["final_norm"]["scale"] = jnp.ones_like(params["final_norm"]["scale"])
    # With no advantage anywhere, decay alone moves a weight of 1.0, by −1e-6 a step.
    settings = Optimizer(learning_rate=1e-6, weight_decay=1.0)
    update = update_of(model, Objective(), settings)
    batch = naive.random_batch([2, 2, 2, 2])._replace(rewards=np.ones(8))

    learner = update.descent.init(params)
    for step in range(1, 101):
        learner = update.learn(learner, batch.experience()).learner
        if step == 50:
            with Checkpoints(tmp_path / "checkpoints", keep=1) as checkpoints:
                checkpoints.save(RunState(step, learner, {}))
                learner = checkpoints.restore(RunState(0, update.descent.shapes, {})).learner

    np.testing.assert_allclose(learner.params["final_norm"]["scale"], 0.9999, atol=3e-6)
    moments = [optax.tree.get(learner.optimizer, name) for name in ("mu", "nu")]
    assert {x.dtype.name for x in jax.tree.leaves([learner.params, moments])} == {"float32"}


@pytest.mark.parametrize("name", ["grpo", "tic_grpo"])
def test_later_updates_divide_by_the_weights_that_sampled(llama, llama_folder, name):
    model, params = llama[0], llama[0].load_params()
    batch, policy = naive.random_batch([7, 1, 2, 6]), load_reference(llama_folder)
    for row, mask in enumerate(batch.mask):
        batch.logprobs[row, mask] = naive.logprobs(policy, batch, row).detach()

    def after(batch, updates, steps):
        optimizer = Optimizer(learning_rate=1e-3, updates=updates)
        update = update_of(model, Objective(name=name), optimizer)
        learner = update.descent.init(jax.tree.map(jnp.copy, params))
        for _ in range(steps):
            learner = update.descent.apply(
                learner, update.gradient(learner.params, None, batch.minibatch())[1]
            )[0]
        return (learner if steps else update.learn(learner, batch.experience())[0]).params

    # A rollout's ratio ignores the sampler's log-probabilities, and so their rounding.
    given = batch._replace(logprobs=batch.logprobs + (name == "tic_grpo"))
    chex.assert_trees_all_close(after(given, 3, 0), after(batch, 1, 3), atol=2e-5)


def test_minibatches_and_epochs_equal_a_torch_loop(llama, llama_folder, tmp_path):
    model, params = llama[0], llama[0].load_params()
    sizes = {"minibatches": 2, "updates": 2, "max_grad_norm": 100.0}
    settings = Optimizer(learning_rate=3e-3, beta1=0.8, beta2=0.9, epsilon=1e-4, **sizes)
    update = update_of(model, Objective(), settings)
    batch, policy = naive.random_batch([4, 3, 4, 5]), load_reference(llama_folder)
    learner, metrics, *_ = update.learn(
        update.descent.init(params), batch.experience(minibatches=2)
    )

    adam = torch.optim.Adam(policy.parameters(), 3e-3, betas=(0.8, 0.9), eps=1e-4)
    for turn in (0, 1, 0, 1):
        adam.zero_grad()
        naive.loss(
            policy, policy, batch._replace(valid=batch.group_id % 2 == turn), Objective()
        ).backward()
        adam.step()
    expected = naive.as_params(policy.named_parameters(), model.network, tmp_path)
    chex.assert_trees_all_close(learner.params, expected, atol=1e-4)
    assert (
        metrics["trained_tokens"]
        == update.gradient(learner.params, None, batch.minibatch())[0]["trained_tokens"]
    )


def test_minibatches_of_a_rollouts_ratio_all_divide_by_the_weights_that_sampled(
    llama, llama_folder
):
    model, params = llama[0], llama[0].load_params()
    batch, policy = naive.random_batch([4, 3, 4, 5]), load_reference(llama_folder)
    for row, mask in enumerate(batch.mask):
        batch.logprobs[row, mask] = naive.logprobs(policy, batch, row).detach()
    settings = Optimizer(learning_rate=1e-3, minibatches=2)
    update = update_of(model, Objective(name="tic_grpo"), settings)

    expected = update.descent.init(jax.tree.map(jnp.copy, params))
    for turn in (0, 1):
        part = batch._replace(valid=batch.group_id % 2 == turn)
        expected = update.descent.apply(
            expected, update.gradient(expected.params, None, part.minibatch())[1]
        )[0]
    experience = batch._replace(logprobs=batch.logprobs + 1).experience(minibatches=2)
    learner = update.learn(update.descent.init(params), experience).learner
    chex.assert_trees_all_close(learner.params, expected.params, atol=1e-4)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_decay_equals_that_of_transformers(schedule):
    settings = Optimizer(
        learning_rate=0.5, schedule=schedule, warmup_steps=3, decay_steps=5, minibatches=2
    )
    sgd = torch.optim.SGD([torch.zeros(1)], 0.5)
    (share,) = transformers.get_scheduler(schedule, sgd, 3, 10).lr_lambdas
    rates = [float(learning_rates(settings)(count)) for count in range(11)]
    expected = [0.125, 0.25, 0.375, *(0.5 * share(count) for count in range(3, 11))]
    assert rates == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["grpo", "dapo", "dr_grpo", "gspo"])
def test_the_clip_range_is_a_setting(name):
    rule = Objective(name=name, clip_low=0.1, clip_high=0.5).rule()
    log_ratio, advantage = jnp.log(jnp.array([[2.0], [0.5], [1.4]])), jnp.array([1.0, -1.0, 1.0])
    losses = rule.surrogate(log_ratio, advantage, jnp.ones((3, 1), bool))
    np.testing.assert_allclose(losses[:, 0], [-1.5, 0.9, -1.4], rtol=1e-6)
