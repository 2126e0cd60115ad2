"""What an advantage or an objective may ask for, and rollouts of several sequences."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from adaroll_jax import Objective
from adaroll_jax.grpo.experience import Minibatch
from adaroll_solver import Feedback
from tests.grpo import formulas, naive
from tests.grpo.test_loss import compare  # noqa: F401

# ruff: noqa: F811 (the fixture)


def minibatch_of(rollouts, shapes, objective, formula=None):
    credit = naive.credit_of(objective, formula)
    (examples,) = credit(rollouts, Feedback(), np.zeros(shapes.prompts), shapes).minibatches
    return Minibatch.pad(examples, shapes)


def mean_over_questions(batch, loss_of_row):
    sizes = np.bincount(batch.group_id)
    return sum(loss_of_row(row) / sizes[x] for row, x in enumerate(batch.group_id)) / len(sizes)


def centred(batch):
    return formulas.advantages("centered", batch.rewards, batch.group_id, batch.valid)


def by_place(rewards, groups, tokens, logprobs):
    """A value for each token, which is 0 for the first."""
    centred = rewards - groups.mean(rewards)
    return (centred[:, None] + tokens / 20 + logprobs / 10) * jnp.arange(tokens.shape[1]) / 4


def by_place_of(batch, row):
    tokens, logprobs = (x[row][batch.mask[row]] for x in (batch.tokens, batch.logprobs))
    values = centred(batch)[row] + tokens / 20 + logprobs / 10
    return torch.tensor(values * np.arange(len(tokens)) / 4)


def test_an_advantage_may_give_a_value_for_each_token(compare):
    batch = naive.random_batch([7, 1, 2, 6])

    def by_a_loop(*models):
        def loss(row):
            return naive.token_losses(*models, batch, row, by_place_of(batch, row)).mean()

        return mean_over_questions(batch, loss)

    ours = minibatch_of(batch.rollouts(), batch.shapes(), Objective(), by_place)
    metrics = compare(ours, Objective(), 3, by_a_loop)
    assert metrics["trained_tokens"] == batch.mask[batch.mask[:, 1]].sum()


def test_each_token_keeps_its_advantage_under_a_rollouts_ratio(compare):
    """This is GSPO-token. The clip is too wide to act."""
    batch = naive.random_batch([7, 1, 2, 6])
    objective = Objective(name="gspo", clip_low=1, clip_high=99)

    def by_a_loop(policy, _):
        def loss(row):
            new = naive.logprobs(policy, batch, row)
            ratio = (new - torch.tensor(batch.logprobs[row][batch.mask[row]])).mean().exp().detach()
            return -(ratio * (new - new.detach()).exp() * by_place_of(batch, row)).mean()

        return mean_over_questions(batch, loss)

    ours = minibatch_of(batch.rollouts(), batch.shapes(), objective, by_place)
    compare(ours, objective, 3, by_a_loop)


def weighted_by_entropy(log_ratio, advantage, mask, entropy):
    return -jnp.exp(log_ratio) * advantage[:, None] * entropy - entropy**2 / 9


def test_an_objective_may_ask_for_the_entropy_and_its_gradient(compare):
    batch = naive.random_batch([7, 1, 2, 6])
    objective = Objective(name=f"{__name__}:weighted_by_entropy", advantage="centered")

    def by_a_loop(policy, _):
        def loss(row):
            old = torch.tensor(batch.logprobs[row][batch.mask[row]])
            ratio = (naive.logprobs(policy, batch, row) - old).exp()
            entropy = naive.entropies(policy, batch, row)
            return (-ratio * centred(batch)[row] * entropy - entropy**2 / 9).mean()

        return mean_over_questions(batch, loss)

    compare(batch, objective, 3, by_a_loop)


@pytest.mark.parametrize("has_advantages", [True, False])
def test_the_entropy_bonus_is_a_plain_mean_over_tokens_and_skips_none(compare, has_advantages):
    batch = naive.random_batch([7, 1, 2, 6])
    batch.rewards[:] *= has_advantages
    batch.valid[3] = False
    objective = Objective(entropy_coef=0.4, skip_below=1.5)
    credit = naive.credit_of(objective)
    experience = credit(batch.rollouts(), Feedback(), np.full(4, 0.99), batch.shapes())

    def by_a_loop(policy, reference):
        entropies = [naive.entropies(policy, batch, row) for row in np.flatnonzero(batch.valid)]
        return naive.loss(policy, reference, batch, objective) - 0.4 * torch.cat(entropies).mean()

    ours = Minibatch.pad(experience.minibatches[0], batch.shapes())
    metrics = compare(ours, objective, 3, by_a_loop)
    assert metrics["trained_tokens"] == batch.mask[batch.valid].sum()


@pytest.mark.parametrize("by_token", [False, True])
def test_a_rollout_of_several_sequences_has_the_gradient_of_their_sum(compare, by_token):
    """The rewritten contexts are more and longer than the run's prompts, and lack their start."""
    start = [0, 4, 5, 6, 7, 8, 9, 9, 3]
    first = naive.random_batch([3, 1, 2, 2])._replace(prompts=[start + x for x in naive.PROMPTS])
    later = naive.random_batch([1] * 8, seed=1)
    later = later._replace(prompts=[[number, *range(4, 9 + 2 * number)] for number in range(8)])
    rollouts, objective = first.rollouts(), Objective(advantage="centered", kl=0.3)
    for rollout, other in list(zip(rollouts, later.rollouts(), strict=True))[:6]:
        rollout.sequences += other.sequences

    def rising(rewards, groups, mask):
        return (rewards - groups.mean(rewards))[:, None] * mask.cumsum(axis=1) / 4

    def by_a_loop(*models):
        def loss(row):
            losses, seen = [], 0
            for part in [first, later][: 1 + (row < 6)]:
                places = torch.arange(seen, seen := seen + part.mask[row].sum()) + 1
                advantage = centred(first)[row] * (places / 4 if by_token else 1)
                losses.append(naive.token_losses(*models, part, row, advantage, kl=0.3))
            return torch.cat(losses).mean()

        return mean_over_questions(first, loss)

    ours = minibatch_of(rollouts, first.shapes(), objective, rising if by_token else None)
    compare(ours, objective, 3, by_a_loop)
