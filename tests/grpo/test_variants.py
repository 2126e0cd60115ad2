"""Objectives × advantages × weightings, on given log-probabilities."""

from functools import cache

import datasets
import jax
import numpy as np
import pytest
import torch
import trl

from adaroll_jax import Objective
from adaroll_jax.grpo.credit import Credit
from adaroll_jax.grpo.objective import OBJECTIVES
from adaroll_solver.advantage import ADVANTAGES
from tests.grpo import formulas, naive
from tests.quick_runs import replied


@cache
def _loss_of(name):
    def loss(logprobs, places, rows):
        given = (rows.old_logprobs, rows.advantage, rows.mask, None, logprobs[places])
        return (rows.weight * OBJECTIVES[name].token_losses(*given)).sum()

    return jax.jit(jax.value_and_grad(loss))


def ours(objective, batch, logprobs):
    learnt = np.flatnonzero(batch.valid if batch.weights is None else batch.valid & batch.weights)
    places = np.resize(learnt, len(logprobs))
    return _loss_of(objective.name)(logprobs, places, batch.minibatch(objective).rows)


def moved(sampled):
    """By amounts that fall on both sides of every objective's clip."""
    rng = np.random.default_rng(1)
    scale = rng.choice([1e-4, 0.05, 0.3], size=(len(sampled), 1))
    return (np.nan_to_num(sampled) + scale * rng.normal(size=sampled.shape)).astype(np.float32)


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("advantage", ADVANTAGES)
def test_every_pairing_equals_its_formula_in_value_and_gradient(name, advantage):
    batch = naive.random_batch([8, 1, 3, 6])
    batch.valid[3], batch.rewards[3] = False, np.nan
    weighting = ["question", "rollout"][list(ADVANTAGES).index(advantage) % 2]
    if advantage in ("grpo", "centered"):
        batch = batch._replace(weights=np.arange(18) % 4 > 0)
    objective = Objective(name=name, advantage=advantage, weighting=weighting)
    new = torch.tensor(moved(batch.logprobs), dtype=torch.float64, requires_grad=True)
    expected = formulas.loss(objective, batch, [x[m] for x, m in zip(new, batch.mask, strict=True)])
    expected.backward()
    loss, gradient = ours(objective, batch, moved(batch.logprobs))
    assert new.grad.abs().max() > 1e-3
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    np.testing.assert_allclose(gradient, new.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("grpo", {"loss_type": "grpo"}),
        ("dapo", {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("cispo", {"loss_type": "cispo", "epsilon_high": 5.0}),
        ("dr_grpo", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        (
            "gspo",
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon": 3e-4,
                "epsilon_high": 4e-4,
            },
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_equal_groups_equal_trl(llama_folder, tmp_path, name, theirs):
    rewards = np.array([1, 0, 0, 0, 1, 1, 1, 1, 0, 1, 1, 0, 1, 1, 0, 1.0])
    settings = trl.GRPOConfig(
        output_dir=str(tmp_path),
        use_cpu=True,
        bf16=False,
        report_to="none",
        num_generations=4,
        per_device_train_batch_size=16,
        max_completion_length=7,
        **theirs,
    )
    prompts = datasets.Dataset.from_dict({"prompt": ["hi"] * 4})
    trainer = trl.GRPOTrainer(str(llama_folder), lambda **_: rewards.tolist(), settings, prompts)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": "hi"}] * 16)

    mask = inputs["completion_mask"].numpy() > 0
    sampled = np.random.default_rng(0).normal(-3, 0.5, mask.shape).astype(np.float32)
    new = torch.tensor(moved(sampled), requires_grad=True)
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (new, new.detach(), None)
    expected = trainer._compute_loss(
        trainer.model, inputs | {"old_per_token_logps": torch.tensor(sampled)}
    )
    expected.backward()

    batch = naive.random_batch([4] * 4)._replace(
        group_id=np.repeat(np.arange(4), 4), mask=mask, logprobs=sampled, rewards=rewards
    )
    loss, gradient = ours(Objective(name=name), batch, moved(sampled))
    assert len(set(mask.sum(axis=1))) > 1
    # TRL's ε beside the standard deviation is 1e-4, and ours 1e-6.
    if name != "cispo":  # whose loss here differs from TRL's by a term with no gradient
        assert loss == pytest.approx(expected.item(), rel=5e-4, abs=1e-6)
    np.testing.assert_allclose(gradient, new.grad, rtol=5e-4, atol=1e-7)


def test_the_overlong_penalty_falls_over_its_margin(llama):
    credit = Credit(llama[0].network, Objective(overlong_tokens=4), max_new_tokens=16)
    rollouts = [replied("", reward=0, longest_reply=length) for length in (1, 12, 13, 16)]
    assert credit.rewards(rollouts).tolist() == [0, 0, -0.25, -1]
