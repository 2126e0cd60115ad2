"""GRPO as a loop over whole sequences, in torch and transformers."""

import dataclasses
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from adaroll_jax import Objective
from adaroll_jax.data.question import Question
from adaroll_jax.data.rollout import Rollout, TokenSequence
from adaroll_jax.grpo.credit import Credit
from adaroll_jax.grpo.experience import Minibatch, Shapes, extent
from adaroll_jax.model.weights import StoredWeights
from adaroll_jax.sampling.prompts import PromptShape
from adaroll_solver import Feedback
from tests.grpo import formulas
from tests.models import WORDS

PROMPTS = [[0, 7, 8, 9, 10, 11], [5], [0, 2, 1, 12], [0, 7, 8, 9, 10, 11]]  # two have one text
TEMPERATURE = 0.8
_CREDITS = {}


def credit_of(objective, formula=None, minibatches=1):
    """Objectives that differ only in the loss share a program."""
    key = (dataclasses.replace(objective, kl=0, entropy_coef=0), formula, minibatches)
    if objective.skip_below:
        key += (objective.skips_rollouts,)
    if key not in _CREDITS:
        network = SimpleNamespace(compiler_options=None)
        _CREDITS[key] = Credit(network, objective, formula, minibatches=minibatches)
    return _CREDITS[key]


class Batch(NamedTuple):
    """Rollouts with their rewards, from which the references work out their own advantages."""

    prompts: list[list[int]]  # one for each group
    group_id: Any
    tokens: Any
    mask: Any
    logprobs: Any
    rewards: Any
    valid: Any
    weights: Any = None
    baselines: Any = None

    def rollouts(self):
        lengths, rollouts = extent(self.mask).sum(axis=1), []
        for row, group in enumerate(self.group_id):
            parts = (np.asarray(x[row][: lengths[row]]) for x in self[2:5])
            sequence = TokenSequence(self.prompts[group], *parts)
            reward = self.rewards[row] if self.valid[row] else np.nan
            rollouts.append(Rollout(Question("?", "", ""), [sequence], group, reward=reward))
        return rollouts

    def shapes(self):
        """With room for prompts that are two tokens longer."""
        prompt = PromptShape.of(self.prompts)
        prompt = prompt._replace(longest=prompt.longest + 2)
        return Shapes(prompt, len(self.prompts), *self.mask.shape)

    def experience(self, objective=None, minibatches=1):
        """What `Update.learn` takes."""
        credit = credit_of(objective or Objective(), minibatches=minibatches)
        feedback, draws = Feedback(self.baselines, self.weights), np.zeros(len(self.prompts))
        return credit(self.rollouts(), feedback, draws, self.shapes())

    def minibatch(self, objective=None):
        """What `Gradient` takes. Rollouts that play no part are left out, and the rest move up."""
        return Minibatch.pad(self.experience(objective).minibatches[0], self.shapes())


def random_batch(sizes, seed=0, width=7):
    """Shuffled rows of uneven length. Some ratios are far enough from 1 to be clipped."""
    rng, rows = np.random.default_rng(seed), sum(sizes)
    mask = np.arange(width) < rng.integers(1, width + 1, size=(rows, 1))
    return Batch(
        PROMPTS,
        group_id=rng.permutation(np.repeat(np.arange(len(sizes)), sizes)),
        tokens=rng.integers(len(WORDS), size=(rows, width)),
        mask=mask,
        logprobs=np.where(mask, rng.normal(-3.3, 0.5, size=mask.shape), np.nan),
        rewards=rng.integers(2, size=rows).astype(float),
        valid=np.ones(rows, bool),
    )


def _distributions(model, batch, row):
    prompt = batch.prompts[batch.group_id[row]]
    tokens = batch.tokens[row][batch.mask[row]].tolist()
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1, : len(WORDS)]
    return torch.distributions.Categorical(logits=logits / TEMPERATURE)


def logprobs(model, batch, row):
    tokens = torch.tensor(batch.tokens[row][batch.mask[row]])
    return _distributions(model, batch, row).log_prob(tokens)


def entropies(model, batch, row):
    return _distributions(model, batch, row).entropy()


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
