"""The programs that add a later job's tokens to the cache that its slot already holds."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from adaroll_jax.model.attention import Context
from adaroll_jax.model.kv_cache import KVCache
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import KEY_VALUE_AXES, constrain
from adaroll_jax.sampling.slots.pool import Pool, laid_out


def read_slots(pool: Pool, slots: jax.Array) -> KVCache:
    """The cache of `slots` [R], with its layers stacked."""
    return KVCache.of_layers(jax.tree.map(lambda x: x[slots], pool.cache))


def prefill_after(
    network: Network,
    params: Params,
    tokens: jax.Array,
    earlier: KVCache,
    at: jax.Array,
    count: jax.Array,
) -> KVCache:
    """The cache of `count` [R] of `tokens` [R, T], after `at` [R] positions of `earlier`."""
    tokens = constrain(network.mesh, tokens, ["rows"])
    before = Context(earlier, at, jnp.arange(len(at)))
    own = network.bind(params)(tokens, before, lengths=count).cache
    return constrain(network.mesh, own, KEY_VALUE_AXES)


def write_slots(
    network: Network, pool: Pool, new: KVCache, slots: jax.Array, at: jax.Array, count: jax.Array
) -> Pool:
    """Writes the first `count` [R] positions of each row of `new` to its slot, from `at` [R]."""
    layers: Iterable[Any] = zip(pool.cache, new.by_layer(), strict=True)
    cache = [stored.written(own, slots, at, count) for stored, own in layers]
    return laid_out(network, pool._replace(cache=cache))
