"""Advantages over groups of unequal size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from adaroll_jax.checks import InputError, check_name
from adaroll_jax.grpo.groups import Groups


def centered(rewards: jax.Array, groups: Groups) -> jax.Array:
    """r − mean."""
    # Equal rewards are found by max == min: their float32 mean can differ from them.
    tied = groups.max(rewards) == -groups.max(-rewards)
    return jnp.where(tied, 0, rewards - groups.mean(rewards))


def standardised(rewards: jax.Array, groups: Groups) -> jax.Array:
    """GRPO's (r − mean) / (std + 1e-6), with n − 1 in the variance."""
    deviation = centered(rewards, groups)
    variance = groups.sum(deviation**2) / jnp.maximum(groups.size() - 1, 1)
    return deviation / (jnp.sqrt(variance) + 1e-6)


ADVANTAGES: dict[str, Callable[[jax.Array, Groups], jax.Array]] = {
    "grpo": standardised,
    "centered": centered,
}


def advantages(
    rewards: ArrayLike,
    group_id: ArrayLike,
    num_groups: int,
    kind: str = "grpo",
    valid: ArrayLike | None = None,
) -> jax.Array:
    """Each rollout's advantage [N] within its group. Under jit, `num_groups` and `kind` are static.

    Args:
        rewards: [N]. NaN marks a missing reward, which is masked.
        group_id: [N], from 0 to `num_groups` − 1, in any order.
        num_groups: the number of questions.
        kind: "grpo" or "centered".
        valid: [N]. A rollout that is not valid gets 0 and does not affect its group.
    """
    check_name("kind", kind, ADVANTAGES)
    scores, ids = jnp.asarray(rewards, jnp.float32), jnp.asarray(group_id)
    kept = jnp.ones(scores.shape, bool) if valid is None else jnp.asarray(valid, bool)
    if scores.ndim != 1 or not scores.shape == ids.shape == kept.shape:
        raise InputError(
            "rewards, group_id and valid must share one shape [N], "
            f"not {scores.shape}, {ids.shape} and {kept.shape}"
        )
    kept &= ~jnp.isnan(scores)
    stray = (kept & ((ids < 0) | (ids >= num_groups))).any()
    if not jnp.issubdtype(ids.dtype, jnp.integer) or (
        not isinstance(stray, jax.core.Tracer) and stray
    ):
        raise InputError(f"group_id must hold integers from 0 to num_groups - 1 = {num_groups - 1}")
    result = ADVANTAGES[kind](jnp.where(kept, scores, 0), Groups(ids, kept, num_groups))
    return jnp.where(kept, result, 0)
