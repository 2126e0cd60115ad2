"""A step's flat rollouts, and the advantage and weight that each has in the loss."""

from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.grpo.advantage import Advantage, advantages
from adaroll_jax.grpo.objective import WEIGHTINGS
from adaroll_jax.grpo.settings import Objective
from adaroll_jax.sampling.prompts import Prompts
from adaroll_solver.advantage import Groups


class Batch(NamedTuple):
    """Group sizes live in `group_id`'s values, and never in a shape."""

    prompts: Prompts  # B of them
    group_id: chex.Array  # [N]
    tokens: chex.Array  # [N, T]
    mask: chex.Array  # [N, T], the model's own tokens; an episode's other turns lie between them
    logprobs: chex.Array  # [N, T], at which the tokens were sampled
    rewards: chex.Array  # [N]
    valid: chex.Array  # [N]; a rollout that is not valid plays no part
    weights: chex.Array | None = None  # [N], on the advantage; at 0 it only serves its group's mean
    baselines: chex.Array | None = None  # [N], in place of the objective's advantage
    draws: chex.Array | None = None  # [N], uniform on [0, 1), for skipping rollouts
    chances: chex.Array | None = None  # [N], of not being skipped
    minibatch: chex.Array | None = None  # [N], those in the loss; the rest still serve advantages

    def padded(self, rows: int) -> Self:
        """With rollouts that are not valid, so that batches of any size compile once."""

        def pad(x: np.ndarray) -> np.ndarray:
            return np.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))

        return type(self)(self.prompts, *jax.tree.map(pad, self[1:]))


class Weighted(NamedTuple):
    """All that the loss needs of a rollout. It can be computed apart from the others."""

    tokens: chex.Array  # [N, T]
    mask: chex.Array  # [N, T]
    sampled: chex.Array  # [N, T]
    weight: chex.Array  # [N, T]
    advantage: chex.Array  # [N]

    def narrowed(self, width: int) -> Self:
        return jax.tree.map(lambda x: x[:, :width] if x.ndim > 1 else x, self)


def extent(mask: chex.Array) -> chex.Array:
    """[N, T]: every token up to the last one of `mask`, all of which the model has to read."""
    positions = np.arange(1, mask.shape[-1] + 1)
    return positions <= (mask * positions).max(axis=-1, keepdims=True)


def overlong_penalty(lengths: np.ndarray, limit: int, margin: int) -> np.ndarray:
    """DAPO's: 0 up to `margin` tokens short of the limit, and then falling evenly to −1."""
    return -np.maximum(lengths - (limit - margin), 0) / max(margin, 1)


def weigh(batch: Batch, objective: Objective, own_advantage: Advantage | None = None) -> Weighted:
    prompts, *arrays, weights, baselines, draws, chances, minibatch = batch
    group_id, tokens, mask, sampled, rewards, valid = map(jnp.asarray, arrays)
    chex.assert_rank(tokens, 2)
    chex.assert_equal_shape([tokens, mask, sampled])
    chex.assert_shape([group_id, rewards, valid], tokens.shape[:1])
    groups = Groups(group_id, valid & ~jnp.isnan(rewards), len(prompts.last_token))
    if baselines is None:
        kind = own_advantage or objective.advantage
        advantage = advantages(rewards, group_id, groups.num_groups, kind, groups.valid)
        weighting = objective.weighting
    else:
        advantage, weighting = jnp.where(groups.valid, rewards - baselines, 0), "rollout"
    if weights is not None:
        groups = groups._replace(valid=groups.valid & (weights != 0))
        advantage = jnp.where(groups.valid, advantage * weights, 0)
    if draws is not None and objective.skips_rollouts:
        if chances is not None:
            advantage = jnp.where(draws < chances, advantage / chances, 0)
        elif objective.skip_below:
            advantage = thinned(advantage, objective.skip_below, jnp.asarray(draws))
    if minibatch is not None:
        groups = groups._replace(valid=groups.valid & minibatch)
    mask &= groups.valid[:, None]
    weight = objective.rule().average(mask, WEIGHTINGS[weighting](groups))
    return Weighted(jnp.where(extent(mask), tokens, 0), mask, sampled, weight, advantage)


def thinned(advantage: jax.Array, least: float, draws: jax.Array) -> jax.Array:
    """An advantage A below `least` in size becomes ±`least` with chance |A|/`least`, or else 0.

    Each built-in loss is proportional to A while A keeps its sign, so its mean is unchanged.
    """
    size = jnp.abs(advantage)
    return jnp.where(draws * least < size, jnp.sign(advantage) * jnp.maximum(size, least), 0)
