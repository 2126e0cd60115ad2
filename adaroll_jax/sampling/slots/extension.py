"""The programs that add an episode's other turns to the cache that its slot already holds."""

import jax
import jax.numpy as jnp

from adaroll_jax.model.attention import Context, KeyValues
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import KEY_VALUE_AXES, constrain
from adaroll_jax.sampling.slots.pool import Pool, laid_out

NEXT_TURN = 2**31 - 1  # folded into a rollout's key; no token has this position


def read_slots(network: Network, pool: Pool, slots: jax.Array) -> KeyValues:
    """The cache of `slots` [R], with its layers stacked."""
    stacked = jax.tree.map(lambda *layers: jnp.stack([x[slots] for x in layers]), *pool.cache)
    return constrain(network.decoding_mesh, stacked, KEY_VALUE_AXES)


def prefill_after(
    network: Network, params: Params, tokens: jax.Array, earlier: KeyValues, at: jax.Array
) -> KeyValues:
    """The keys and values of `tokens` [R, T], after the first `at` [R] positions of `earlier`."""
    tokens = constrain(network.mesh, tokens, ["rows"])
    _, own, _ = network.bind(params)(tokens, Context(earlier, at, jnp.arange(len(at))))
    return constrain(network.mesh, own, KEY_VALUE_AXES)


def write_slots(
    network: Network, pool: Pool, new: KeyValues, slots: jax.Array, at: jax.Array, count: jax.Array
) -> Pool:
    """Writes the first `count` [R] positions of each row of `new` to its slot, from `at` [R]."""
    offset, width = jnp.arange(new.width), pool.cache[0].width
    positions = jnp.where(offset < count[:, None], at[:, None] + offset, width)  # [R, T]

    def written(stored: jax.Array, own: jax.Array) -> jax.Array:
        return stored.at[slots[:, None], :, positions].set(own.swapaxes(1, 2), mode="drop")

    cache = [
        KeyValues(*(written(x, own[layer]) for x, own in zip(stored, new, strict=True)))
        for layer, stored in enumerate(pool.cache)
    ]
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
