"""Objectives: a loss for each token, and the weight that the token has in the batch.

The loss is Σ weight · token loss. Weights come from the whole batch before it is divided, so
micro-batches and devices only add their parts up.
"""

import inspect
import math
from collections.abc import Callable, Container
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

# Log-ratios are clamped to this before `exp`, which overflows float32 at 88.
MAX_LOG_RATIO = 20.0
MAX_IMPORTANCE = 2.0


def clipped_surrogate(
    log_ratio: jax.Array, advantage: jax.Array, mask: jax.Array, *, below: float, above: float
) -> jax.Array:
    """−min(ρ·A, clip(ρ, 1 − below, 1 + above)·A), with a ratio for each token."""
    ratio = jnp.exp(jnp.minimum(log_ratio, MAX_LOG_RATIO))
    clipped = jnp.clip(ratio, 1 - below, 1 + above)
    return -jnp.minimum(ratio * _by_token(advantage), clipped * _by_token(advantage))


def gspo_surrogate(
    log_ratio: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    below: float = 3e-4,
    above: float = 4e-4,
) -> jax.Array:
    """The same with one ratio for a rollout: the geometric mean of its tokens'."""
    lengths = jnp.maximum(mask.sum(axis=1, keepdims=True), 1)
    mean = _of_sequence(log_ratio, advantage, mask) / lengths
    return clipped_surrogate(mean * mask, advantage, mask, below=below, above=above)


def tic_surrogate(
    log_ratio: jax.Array, advantage: jax.Array, mask: jax.Array, *, above: float = 0.28
) -> jax.Array:
    """−min(ρ, 1 + above)·A, where ρ is the product of a rollout's ratios."""
    ratio = jnp.exp(jnp.minimum(_of_sequence(log_ratio, advantage, mask), math.log(1 + above)))
    return -ratio * _by_token(advantage) * mask


def cispo_surrogate(
    log_ratio: jax.Array, advantage: jax.Array, mask: jax.Array, *, above: float = 4.0
) -> jax.Array:
    """−min(ρ, 1 + above)·A·log ρ, with no gradient through the first factor, so none is clipped."""
    weight = jnp.exp(jnp.minimum(jax.lax.stop_gradient(log_ratio), math.log(1 + above)))
    return -weight * _by_token(advantage) * log_ratio


def k3_divergence(logprobs: jax.Array, reference: chex.Array, mask: jax.Array) -> jax.Array:
    """The estimate exp(d) − d − 1 of KL(policy ‖ reference), d = log(reference / policy)."""
    difference = jnp.clip(_masked(reference - logprobs, mask), -MAX_LOG_RATIO, MAX_LOG_RATIO)
    return jnp.expm1(difference) - difference


def truncated_importance(old: chex.Array, sampled: chex.Array, mask: jax.Array) -> jax.Array:
    """min(old / sampler, 2) for each token: the weight of one that earlier weights drew."""
    return jnp.exp(jnp.minimum(_masked(old - sampled, mask), math.log(MAX_IMPORTANCE)))


def mean_over_rollouts(mask: jax.Array, weight: jax.Array) -> jax.Array:
    """Token weights for a mean over each rollout's tokens, and then over rollouts."""
    return _normalised(weight[:, None] * mask / jnp.maximum(mask.sum(axis=1, keepdims=True), 1))


def mean_over_tokens(mask: jax.Array, weight: jax.Array) -> jax.Array:
    """Token weights for one mean over all the tokens of the batch."""
    return _normalised(weight[:, None] * mask)


def sum_over_constant(mask: jax.Array, weight: jax.Array, *, limit: int) -> jax.Array:
    """Token weights for each rollout's sum over the `limit` on its length, and then a mean."""
    return _normalised(weight)[:, None] * mask / limit


class Rule(NamedTuple):
    """An objective of your own, whose loss is the sum over tokens of weight · token loss.

    Attributes:
        surrogate: a function of (log_ratio [N, T], advantage [N], mask [N, T]) that gives each
            token's loss [N, T]. It must treat each row on its own, since it sees a few at a time.
            The advantage is [N, T] if yours gives one for each token. If it has a parameter named
            `entropy`, that gets the model's entropy at each token [N, T], with its gradient.
        average: a function of (mask [N, T], each rollout's weight [N]) that gives each token's
            weight [N, T]. A parameter named `limit` gets the most tokens that a rollout may have.
        exact_ratio: whether the ratio divides by the update's own first pass, and not by the
            sampler. They differ by rounding, which in bfloat16 would pass a narrow clip.
    """

    surrogate: Callable[..., jax.Array]
    average: Callable[..., jax.Array] = mean_over_rollouts
    exact_ratio: bool = False

    @property
    def takes_entropy(self) -> bool:
        return bool(asked_of(self.surrogate, 3, ["entropy"]))

    def average_within(self, limit: int) -> Callable[..., jax.Array]:
        return partial(self.average, **dict.fromkeys(asked_of(self.average, 2, ["limit"]), limit))

    def token_losses(
        self,
        old: chex.Array,
        advantage: chex.Array,
        mask: jax.Array,
        entropy: jax.Array | None,
        logprobs: jax.Array,
    ) -> jax.Array:
        """[N, T]. The surrogate sees a log-ratio of 0 outside the mask."""
        more = {"entropy": entropy} if self.takes_entropy else {}
        losses = self.surrogate(_masked(logprobs - old, mask), advantage, mask, **more)
        chex.assert_equal_shape([losses := _masked(losses, mask), mask])
        return losses


def asked_of(function: Callable[..., Any], leading: int, offered: Container[str]) -> list[str]:
    """Those of the `offered` that a user's function names, after its `leading` parameters."""
    later = list(inspect.signature(function).parameters)[leading:]
    return [x for x in later if x in offered and x not in getattr(function, "keywords", ())]


OBJECTIVES = {
    "grpo": Rule(partial(clipped_surrogate, below=0.2, above=0.2), mean_over_rollouts),
    "dapo": Rule(partial(clipped_surrogate, below=0.2, above=0.28), mean_over_tokens),
    "dr_grpo": Rule(partial(clipped_surrogate, below=0.2, above=0.2), sum_over_constant),
    "gspo": Rule(gspo_surrogate, exact_ratio=True),
    "tic_grpo": Rule(tic_surrogate, exact_ratio=True),
    "cispo": Rule(cispo_surrogate, mean_over_tokens),
}
# The mean cross-entropy of tokens that nothing sampled, whose old log-probabilities are so 0.
CROSS_ENTROPY = Rule(lambda logprobs, advantage, mask: -logprobs, mean_over_tokens)


def _by_token(advantage: jax.Array) -> jax.Array:
    return advantage.reshape(len(advantage), -1)


def _of_sequence(log_ratio: jax.Array, advantage: jax.Array, mask: jax.Array) -> jax.Array:
    """Each row's sum, to broadcast over its tokens.

    If each token has an advantage of its own, the gradient at a token is that token's alone, times
    their number, as in GSPO-token.
    """
    total, count = log_ratio.sum(axis=1, keepdims=True), mask.sum(axis=1, keepdims=True)
    own = count * (log_ratio - jax.lax.stop_gradient(log_ratio))
    return total if advantage.ndim == 1 else jax.lax.stop_gradient(total) + own


def _masked(values: chex.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, values, 0)  # not a product, which would let NaN and inf through


def _normalised(weights: jax.Array) -> jax.Array:
    total = weights.sum()
    return weights / jnp.where(total > 0, total, 1)
