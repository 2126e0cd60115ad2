"""Objectives: a loss for each token, and the weight that the token has in the batch.

The loss is Σ weight · token loss. Weights come from the whole batch before it is divided, so
micro-batches and devices only add their parts up.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from adaroll_jax.grpo.groups import Groups

# Log-ratios are clamped to this before `exp`, which overflows float32 at 88.
MAX_LOG_RATIO = 20.0


def clipped_surrogate(
    log_ratio: jax.Array, advantage: jax.Array, *, below: float, above: float
) -> jax.Array:
    """−min(ρ·A, clip(ρ, 1 − below, 1 + above)·A), for log ρ [N, T] and A [N]."""
    ratio = jnp.exp(jnp.minimum(log_ratio, MAX_LOG_RATIO))
    clipped = jnp.clip(ratio, 1 - below, 1 + above)
    return -jnp.minimum(ratio * advantage[:, None], clipped * advantage[:, None])


def k3_divergence(logprobs: jax.Array, reference: jax.Array, mask: jax.Array) -> jax.Array:
    """The estimate exp(d) − d − 1 of KL(policy ‖ reference), d = log(reference / policy)."""
    difference = jnp.clip(_masked(reference - logprobs, mask), -MAX_LOG_RATIO, MAX_LOG_RATIO)
    return jnp.expm1(difference) - difference


def mean_over_rollouts(mask: jax.Array, weight: jax.Array) -> jax.Array:
    """Token weights for a mean over each rollout's tokens, and then over rollouts."""
    return _normalised(weight[:, None] * mask / jnp.maximum(mask.sum(axis=1, keepdims=True), 1))


def mean_over_tokens(mask: jax.Array, weight: jax.Array) -> jax.Array:
    """Token weights for one mean over all the tokens of the batch."""
    return _normalised(weight[:, None] * mask)


class Rule(NamedTuple):
    surrogate: Callable[[jax.Array, jax.Array], jax.Array]  # (log ρ [N, T], A [N]) → [N, T]
    average: Callable[[jax.Array, jax.Array], jax.Array]  # (mask [N, T], weight [N]) → [N, T]

    def token_losses(
        self, logprobs: jax.Array, sampled: jax.Array, advantage: jax.Array, mask: jax.Array
    ) -> jax.Array:
        """[N, T], from the policy's log-probabilities and those at which tokens were sampled."""
        chex.assert_equal_shape([logprobs, sampled, mask])
        chex.assert_shape(advantage, mask.shape[:1])
        return _masked(self.surrogate(_masked(logprobs - sampled, mask), advantage), mask)


OBJECTIVES = {
    "grpo": Rule(partial(clipped_surrogate, below=0.2, above=0.2), mean_over_rollouts),
    "dapo": Rule(partial(clipped_surrogate, below=0.2, above=0.28), mean_over_tokens),
}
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
