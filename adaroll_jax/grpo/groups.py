"""Statistics of groups of any size, as segment sums over flat rollouts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Groups(NamedTuple):
    """Each method gives every rollout [N] its own group's figure, over the valid rollouts."""

    group_id: jax.Array  # [N]
    valid: jax.Array  # [N]
    num_groups: int  # B

    def sum(self, values: jax.Array) -> jax.Array:
        kept = jnp.where(self.valid, values, 0)
        return jax.ops.segment_sum(kept, self.group_id, self.num_groups)[self.group_id]

    def max(self, values: jax.Array) -> jax.Array:
        kept = jnp.where(self.valid, values, -jnp.inf)
        return jax.ops.segment_max(kept, self.group_id, self.num_groups)[self.group_id]

    def size(self) -> jax.Array:
        return self.sum(jnp.ones(self.group_id.shape))

    def mean(self, values: jax.Array) -> jax.Array:
        return self.sum(values) / jnp.maximum(self.size(), 1)
