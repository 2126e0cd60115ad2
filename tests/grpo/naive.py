"""GRPO as a loop over whole sequences, in torch and transformers."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.torch
import torch

from adaroll_jax import Objective
from adaroll_jax.grpo.experience import Experience, Rewarded, assign_credit
from adaroll_jax.model.weights import StoredWeights
from adaroll_jax.sampling.prompts import Prompts
from tests.grpo import formulas
from tests.models import WORDS

PROMPTS = [[0, 7, 8, 9, 10, 11], [5], [0, 2, 1, 12], [0, 7, 8, 9, 10, 11]]  # two have one text
TEMPERATURE = 0.8


_assign_credit = jax.jit(assign_credit, static_argnums=(1, 2))


class Batch(NamedTuple):
    """Rollouts with their rewards, from which the references work out their own advantages."""

    prompts: Prompts
    group_id: Any
    tokens: Any
    mask: Any
    logprobs: Any
    rewards: Any
    valid: Any
    weights: Any = None
    baselines: Any = None

    def experience(self, objective=None):
        rewards = np.where(self.valid, self.rewards, np.nan)
        rewarded = Rewarded(self.group_id, rewards, self.weights, self.baselines)
        objective = objective or Objective()
        one_program = {"name": "grpo", "kl": 0, "advantage": objective.advantage_name}
        objective = dataclasses.replace(objective, **one_program)
        credit = _assign_credit(rewarded, len(self.prompts.last_token), objective)
        return Experience(*self[:5], *jax.device_get(credit))


def random_batch(sizes, seed=0, width=7):
    """Shuffled rows of uneven length. Some ratios are far enough from 1 to be clipped."""
    rng, rows = np.random.default_rng(seed), sum(sizes)
    mask = np.arange(width) < rng.integers(1, width + 1, size=(rows, 1))
    return Batch(
        Prompts.pad(PROMPTS, len(PROMPTS), 2 + max(map(len, PROMPTS))),
        group_id=rng.permutation(np.repeat(np.arange(len(sizes)), sizes)),
        tokens=rng.integers(len(WORDS), size=(rows, width)),
        mask=mask,
        logprobs=np.where(mask, rng.normal(-3.3, 0.5, size=mask.shape), np.nan),
        rewards=rng.integers(2, size=rows).astype(float),
        valid=np.ones(rows, bool),
    )


def logprobs(model, batch, row):
    prompt = PROMPTS[batch.group_id[row]]
    tokens = batch.tokens[row][batch.mask[row]].tolist()
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1, : len(WORDS)]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(tokens)), tokens]


def token_losses(model, reference, batch, row, advantage, *, above=0.2, kl=0.0):
    new = logprobs(model, batch, row)
    ratio = (new - torch.tensor(batch.logprobs[row][batch.mask[row]])).exp()
    losses = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1 + above) * advantage)
    log_ratio = logprobs(reference, batch, row).detach() - new
    return losses + kl * (log_ratio.exp() - log_ratio - 1)


def loss(model, reference, batch, objective):
    rows = np.flatnonzero(batch.valid)
    new, anchor = ([logprobs(x, batch, row) for row in rows] for x in (model, reference))
    return formulas.loss(
        objective, batch, dict(zip(rows, new, strict=True)), dict(zip(rows, anchor, strict=True))
    )


def as_params(named_tensors, network, folder):
    """Torch's weights or gradients, in our layout."""
    file = folder / "tensors.safetensors"
    safetensors.torch.save_file({name: x.detach().clone() for name, x in named_tensors}, file)
    return StoredWeights([file], network).load()


def gradient_of(model, network, folder):
    """In our layout, by way of the names under which transformers stores weights."""
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained(folder / "gradient")
    return StoredWeights([folder / "gradient/model.safetensors"], network).load()
