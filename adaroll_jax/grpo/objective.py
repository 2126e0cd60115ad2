"""Objectives: a loss for each token, and the weight that the token has in the batch.

The loss is Σ weight · token loss. Weights come from the whole batch before it is divided, so
micro-batches and devices only add their parts up.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from adaroll_solver.advantage import Groups

# Log-ratios are clamped to this before `exp`, which overflows float32 at 88.
MAX_LOG_RATIO = 20.0
MAX_IMPORTANCE = 2.0


def clipped_surrogate(
    log_ratio: jax.Array, advantage: jax.Array, mask: jax.Array, *, below: float, above: float
) -> jax.Array:
    """−min(ρ·A, clip(ρ, 1 − below, 1 + above)·A), with a ratio for each token."""
    ratio = jnp.exp(jnp.minimum(log_ratio, MAX_LOG_RATIO))
    clipped = jnp.clip(ratio, 1 - below, 1 + above)
    return -jnp.minimum(ratio * advantage[:, None], clipped * advantage[:, None])


def gspo_surrogate(
    log_ratio: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    below: float = 3e-4,
    above: float = 4e-4,
) -> jax.Array:
    """The same with one ratio for a rollout: the geometric mean of its tokens'."""
    mean = log_ratio.sum(axis=1, keepdims=True) / jnp.maximum(mask.sum(axis=1, keepdims=True), 1)
    return clipped_surrogate(mean * mask, advantage, mask, below=below, above=above)


def tic_surrogate(
    log_ratio: jax.Array, advantage: jax.Array, mask: jax.Array, *, above: float = 0.28
) -> jax.Array:
    """−min(ρ, 1 + above)·A, where ρ is the product of a rollout's ratios."""
    ratio = jnp.exp(jnp.minimum(log_ratio.sum(axis=1, keepdims=True), math.log(1 + above)))
    return -ratio * advantage[:, None] * mask


def cispo_surrogate(
    log_ratio: jax.Array, advantage: jax.Array, mask: jax.Array, *, above: float = 4.0
) -> jax.Array:
    """−min(ρ, 1 + above)·A·log ρ, with no gradient through the first factor, so none is clipped."""
    weight = jnp.exp(jnp.minimum(jax.lax.stop_gradient(log_ratio), math.log(1 + above)))
    return -weight * advantage[:, None] * log_ratio


def k3_divergence(logprobs: jax.Array, reference: jax.Array, mask: jax.Array) -> jax.Array:
    """The estimate exp(d) − d − 1 of KL(policy ‖ reference), d = log(reference / policy)."""
    difference = jnp.clip(_masked(reference - logprobs, mask), -MAX_LOG_RATIO, MAX_LOG_RATIO)
    return jnp.expm1(difference) - difference


def truncated_importance(anchor: jax.Array, sampled: jax.Array, mask: jax.Array) -> jax.Array:
    """min(anchor / sampler, 2) for each token: the weight of one that earlier weights drew."""
    return jnp.exp(jnp.minimum(_masked(anchor - sampled, mask), math.log(MAX_IMPORTANCE)))


def mean_over_rollouts(mask: jax.Array, weight: jax.Array) -> jax.Array:
    """Token weights for a mean over each rollout's tokens, and then over rollouts."""
    return _normalised(weight[:, None] * mask / jnp.maximum(mask.sum(axis=1, keepdims=True), 1))


def mean_over_tokens(mask: jax.Array, weight: jax.Array) -> jax.Array:
    """Token weights for one mean over all the tokens of the batch."""
    return _normalised(weight[:, None] * mask)


def sum_over_constant(mask: jax.Array, weight: jax.Array) -> jax.Array:
    """Token weights for each rollout's sum over T, the limit on its length, and then a mean."""
    return _normalised(weight)[:, None] * mask / mask.shape[1]


class Rule(NamedTuple):
    """An objective. `surrogate` must treat each rollout on its own: it sees a few at a time."""

    # (log ρ [N, T], 0 where masked; A [N]; mask [N, T]) → each token's loss [N, T]
    surrogate: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    # (mask [N, T], each rollout's weight [N]) → each token's weight [N, T]
    average: Callable[[jax.Array, jax.Array], jax.Array] = mean_over_rollouts
    # Whether ρ divides by the update's own first pass, and not by the sampler. They differ by
    # rounding, which in bfloat16 would pass a rollout's narrow clip, or add up along it.
    exact_ratio: bool = False

    def token_losses(
        self, logprobs: jax.Array, sampled: jax.Array, advantage: jax.Array, mask: jax.Array
    ) -> jax.Array:
        """[N, T], from the policy's log-probabilities and those at which tokens were sampled."""
        chex.assert_equal_shape([logprobs, sampled, mask])
        chex.assert_shape(advantage, mask.shape[:1])
        return _masked(self.surrogate(_masked(logprobs - sampled, mask), advantage, mask), mask)

    def clipped(
        self, logprobs: jax.Array, sampled: jax.Array, advantage: jax.Array, mask: jax.Array
    ) -> jax.Array:
        """[N, T]: the tokens that have an advantage and yet no gradient, under any surrogate."""
        slope = jax.grad(lambda x: self.token_losses(x, sampled, advantage, mask).sum())(logprobs)
        return mask & (advantage != 0)[:, None] & (slope == 0)


OBJECTIVES = {
    "grpo": Rule(partial(clipped_surrogate, below=0.2, above=0.2), mean_over_rollouts),
    "dapo": Rule(partial(clipped_surrogate, below=0.2, above=0.28), mean_over_tokens),
    "dr_grpo": Rule(partial(clipped_surrogate, below=0.2, above=0.2), sum_over_constant),
    "gspo": Rule(gspo_surrogate, exact_ratio=True),
    "tic_grpo": Rule(tic_surrogate, exact_ratio=True),
    "cispo": Rule(cispo_surrogate, mean_over_tokens),
}
# The gradient of the mean cross-entropy of tokens whose advantage is 1.
SUPERVISED = Rule(
    lambda log_ratio, a, _: -log_ratio * a[:, None], mean_over_tokens, exact_ratio=True
)
# A rollout's weight [N], before normalising: 1/(B·n) or 1/N in the end. Equal groups make them one.
WEIGHTINGS: dict[str, Callable[[Groups], jax.Array]] = {
    "question": lambda groups: groups.valid / jnp.maximum(groups.size(), 1),
    "rollout": lambda groups: groups.valid.astype(jnp.float32),
}


def _masked(values: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, values, 0)  # not a product, which would let NaN and inf through


def _normalised(weights: jax.Array) -> jax.Array:
    total = weights.sum()
    return weights / jnp.where(total > 0, total, 1)
