"""The programs that add an episode's other turns to the cache that its slot already holds."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from adaroll_jax.model.attention import Context
from adaroll_jax.model.memory import Memory
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import KEY_VALUE_AXES, constrain
from adaroll_jax.sampling.slots.pool import Pool, laid_out

NEXT_TURN = 2**31 - 1  # folded into a rollout's key; no token has this position


def read_slots(pool: Pool, slots: jax.Array) -> Memory:
    """The cache of `slots` [R], with its layers stacked."""
    return Memory.of_layers(jax.tree.map(lambda x: x[slots], pool.cache))


def prefill_after(
    network: Network,
    params: Params,
    tokens: jax.Array,
    earlier: Memory,
    at: jax.Array,
    count: jax.Array,
) -> Memory:
    """The memory of `count` [R] of `tokens` [R, T], after `at` [R] positions of `earlier`."""
    tokens, before = (
        constrain(network.mesh, tokens, ["rows"]),
        Context(earlier, at, jnp.arange(len(at))),
    )
    own = network.bind(params)(tokens, before, lengths=count).memory
    return constrain(network.mesh, own, KEY_VALUE_AXES)


def write_slots(
    network: Network, pool: Pool, new: Memory, slots: jax.Array, at: jax.Array, count: jax.Array
) -> Pool:
    """Writes the first `count` [R] positions of each row of `new` to its slot, from `at` [R]."""
    layers: Iterable[Any] = zip(pool.cache, new.by_layer(), strict=True)
    cache = [stored.written(own, slots, at, count) for stored, own in layers]
    return laid_out(network, pool._replace(cache=cache))


def resume(
    network: Network, pool: Pool, limit: jax.Array, start: jax.Array, first_input: jax.Array
) -> Pool:
    """Starts a new reply in each slot whose `limit` [S] is above 0."""
    chosen = limit > 0
    keys = jax.vmap(lambda key: jax.random.fold_in(key, NEXT_TURN))(pool.key)
    pool = pool._replace(
        start=jnp.where(chosen, start, pool.start),
        length=jnp.where(chosen, 0, pool.length),
        limit=jnp.where(chosen, limit, pool.limit),
        running=pool.running | chosen,
        next_input=jnp.where(chosen, first_input, pool.next_input),
        key=jnp.where(chosen, keys, pool.key),
    )
    return laid_out(network, pool)
