"""What passes from sampling to learning, and the step from rewards to its advantages."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.grpo.advantage import Advantage, advantages
from adaroll_jax.grpo.objective import WEIGHTINGS
from adaroll_jax.grpo.settings import Objective
from adaroll_jax.sampling.prompts import Prompts
from adaroll_solver import Groups


class Experience(NamedTuple):
    """N flat rollouts, with all that the update needs of them.

    Group sizes live in `group_id`'s values, and never in a shape. A rollout of weight 0 plays no
    part, so steps of any size can be padded to one shape and compile once.
    """

    prompts: Prompts  # B of them
    group_id: chex.Array  # [N]
    tokens: chex.Array  # [N, T]
    mask: chex.Array  # [N, T], the model's own tokens; an episode's other turns lie between them
    logprobs: chex.Array  # [N, T], at which the tokens were sampled
    advantages: chex.Array  # [N]
    weights: chex.Array  # [N], in the mean over rollouts
    sampled_at: int = 0  # the number of steps that the sampling weights had taken
    routes: chex.Array | None = None  # [N, T], the sampler's choices of experts


class Rewarded(NamedTuple):
    """N rollouts' rewards, and what their allocator says of them."""

    group_id: chex.Array  # [N]
    rewards: chex.Array  # [N]; NaN for a rollout that plays no part
    weights: chex.Array | None = None  # [N], on the advantage; at 0 it only serves its group's mean
    baselines: chex.Array | None = None  # [N], in place of the objective's advantage
    draws: chex.Array | None = None  # [N], uniform on [0, 1), for skipping rollouts
    chances: chex.Array | None = None  # [N], of not being skipped


def assign_credit(
    rewarded: Rewarded, num_groups: int, objective: Objective, own: Advantage | None = None
) -> tuple[jax.Array, jax.Array]:
    """`Experience.advantages` and `Experience.weights`. `own` replaces the objective's formula."""
    group_id, rewards, weights, baselines, draws, chances = jax.tree.map(jnp.asarray, rewarded)
    groups = Groups(group_id, ~jnp.isnan(rewards), num_groups)
    if baselines is None:
        kind, weighting = own or objective.advantage_name, objective.weighting
        advantage = advantages(rewards, group_id, num_groups, kind, groups.valid)
    else:
        advantage, weighting = jnp.where(groups.valid, rewards - baselines, 0), "rollout"
    if weights is not None:
        groups = groups._replace(valid=groups.valid & (weights != 0))
        advantage = jnp.where(groups.valid, advantage * weights, 0)
    if draws is not None and objective.skips_rollouts:
        if chances is not None:
            advantage = jnp.where(draws < chances, advantage / chances, 0)
        elif objective.skip_below:
            advantage = thinned(advantage, objective.skip_below * jnp.abs(advantage).max(), draws)
    return advantage, WEIGHTINGS[weighting](groups)


def thinned(advantage: jax.Array, least: chex.Numeric, draws: jax.Array) -> jax.Array:
    """An advantage A below `least` in size becomes ±`least` with chance |A|/`least`, or else 0.

    Each built-in loss is proportional to A while A keeps its sign, so its mean is unchanged.
    """
    size = jnp.abs(advantage)
    return jnp.where(draws * least < size, jnp.sign(advantage) * jnp.maximum(size, least), 0)


def overlong_penalty(lengths: np.ndarray, limit: int, margin: int) -> np.ndarray:
    """DAPO's: 0 up to `margin` tokens short of the limit, and then falling evenly to −1."""
    return -np.maximum(lengths - (limit - margin), 0) / max(margin, 1)
