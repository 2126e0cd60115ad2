"""The slots on the device, and the fixed-shape programs that fill and advance them.

Shapes: S slots, T new tokens at most, W cached positions.
"""

import functools
import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from adaroll_jax.model.decoder import DecodingWeights, next_logits
from adaroll_jax.model.kv_cache import KVCache, LayerCache
from adaroll_jax.model.network import Network
from adaroll_jax.model.sharding import KEY_VALUE_AXES, constrain
from adaroll_jax.sampling.distribution import TokenDistribution

# For writes to slots. A deterministic GPU makes them one at a time unless they are all distinct.
DISTINCT: dict[str, Any] = {"mode": "drop", "unique_indices": True}
NEXT_TURN = 2**31 - 1  # folded into a key, where no token has that position


class Pool(NamedTuple):
    """The state of every slot."""

    cache: list[LayerCache]  # for each layer: a slot's prompt, and then its own tokens
    tokens: jax.Array  # [S, T]; stale beyond `length`, as `cache` and `logprobs` are
    logprobs: jax.Array  # [S, T]
    start: jax.Array  # [S], the positions that its prompt takes
    length: jax.Array  # [S]
    limit: jax.Array  # [S], T at most
    running: jax.Array  # [S]
    next_input: jax.Array  # [S]
    key: jax.Array  # [S], the job's random key
    routes: jax.Array | None  # [S, T], in a mixture of experts

    @property
    def width(self) -> int:
        return self.cache[0][0].shape[-2]


class Admissions(NamedTuple):
    """Jobs to start. The arrays are [S, ...], and only their first `used` entries are read."""

    used: chex.Array
    slot: chex.Array
    seed: chex.Array
    limit: chex.Array
    source: chex.Array  # its prompt's row in the pages
    start: chex.Array
    first_input: chex.Array

    def slots(self) -> jax.Array:
        """An unused entry's is past the end, so its write is dropped."""
        entries = jnp.arange(jnp.size(self.slot))
        return jnp.where(entries < self.used, self.slot, len(entries) + entries)


def empty_pool(network: Network, max_new_tokens: int, slots: int, width: int) -> Pool:
    zeros, tokens = (jnp.zeros(size, jnp.int32) for size in (slots, (slots, max_new_tokens)))
    pool = Pool(
        cache=KVCache.empty(network.shape, network.dtype, slots, width).by_layer(),
        tokens=tokens,
        logprobs=jnp.zeros((slots, max_new_tokens), jnp.float32),
        start=zeros,
        length=zeros,
        limit=zeros,
        running=zeros.astype(bool),
        next_input=zeros,
        key=jax.vmap(jax.random.key)(zeros),
        routes=tokens if network.shape.routing else None,
    )
    return laid_out(network, pool)


def resized_layer(network: Network, stored: LayerCache, kept: jax.Array, width: int) -> LayerCache:
    """One layer's cache for the slots `kept`. A layer at a time, so there are never two pools."""
    stored = jax.tree.map(lambda x: x[kept], stored).widened(width)
    return constrain(network.decoding_mesh, stored, KEY_VALUE_AXES[1:])


def resized_slots(network: Network, pool: Pool, kept: jax.Array) -> Pool:
    """The rest of the slots `kept`, in that order. −1 makes an idle slot."""
    pool = jax.tree.map(lambda x: x[kept], pool)
    return laid_out(network, pool._replace(running=pool.running & (kept >= 0)))


def admit(network: Network, pool: Pool, prefixes: KVCache, new: Admissions) -> Pool:
    """Copies each new job's prompt into its slot, so that decoding reads one local cache."""
    slot = new.slots()
    at_once = math.ceil(len(slot) / 8)  # a refill is usually of a few slots, and pays for those

    def copy(turn: jax.Array, cache: list[LayerCache]) -> list[LayerCache]:
        to, source = (
            jax.lax.dynamic_slice_in_dim(x, turn * at_once, at_once) for x in (slot, new.source)
        )

        def copied(stored: jax.Array, own: jax.Array) -> jax.Array:
            width = min(stored.shape[-2], own.shape[-2])
            return stored.at[to, :, :width].set(own[:, :, :width], **DISTINCT)

        taken = jax.tree.map(lambda x: x[:, source], prefixes)
        return jax.tree.map(copied, cache, taken.by_layer())

    cache = jax.lax.fori_loop(0, -(-new.used // at_once), copy, pool.cache)
    return begin(network, pool._replace(cache=cache), new)


def begin(network: Network, pool: Pool, new: Admissions) -> Pool:
    """Starts jobs whose tokens are in their slots' caches."""
    slot = new.slots()
    pool = pool._replace(
        start=pool.start.at[slot].set(new.start, **DISTINCT),
        length=pool.length.at[slot].set(0, **DISTINCT),
        limit=pool.limit.at[slot].set(new.limit, **DISTINCT),
        running=pool.running.at[slot].set(True, **DISTINCT),
        next_input=pool.next_input.at[slot].set(new.first_input, **DISTINCT),
        key=pool.key.at[slot].set(jax.vmap(_key_of)(new.seed), **DISTINCT),
    )
    return laid_out(network, pool)


def _key_of(seed: jax.Array) -> jax.Array:
    first, *others, turn = seed
    key = functools.reduce(jax.random.fold_in, others, jax.random.key(first))
    return jax.lax.fori_loop(0 * turn, turn, lambda _, x: jax.random.fold_in(x, NEXT_TURN), key)


def halt(network: Network, pool: Pool, slots: jax.Array) -> Pool:
    """Stops the slots that the mask [S] marks."""
    return laid_out(network, pool._replace(running=pool.running & ~slots))


def decode(
    pool: Pool,
    weights: DecodingWeights,
    most_idle: jax.Array,
    *,
    network: Network,
    distribution: TokenDistribution,
    stop_ids: tuple[int, ...],
    steps: int,
) -> Pool:
    """Advances the running slots by `steps` tokens, or until `most_idle` slot-steps have idled."""
    slots, max_new_tokens = pool.tokens.shape
    slot, began = jnp.arange(slots), pool.running.sum()

    def advance(carry: tuple[int, jax.Array, Pool]) -> tuple[int, jax.Array, Pool]:
        done, idled, pool = carry
        keys = jax.vmap(jax.random.fold_in)(pool.key, pool.length)
        positions = jnp.where(pool.running, pool.start + pool.length, pool.width)
        # Pinned as replicated, or their division by rows would spread back into the whole pool.
        inputs, positions, keys = constrain(
            network.decoding_mesh, (pool.next_input, positions, keys), ()
        )
        logits, cache, route = next_logits(network, weights, inputs, pool.cache, positions)
        drawn = constrain(network.decoding_mesh, distribution.sample(logits, keys), ["rows"])
        # These are all that replicas exchange.
        token, logprob, route = constrain(network.decoding_mesh, (*drawn, route), ())

        at = jnp.where(pool.running, pool.length, max_new_tokens)  # an idle slot's write is dropped
        length = pool.length + pool.running
        advanced = pool._replace(
            cache=cache,
            tokens=pool.tokens.at[slot, at].set(token, **DISTINCT),
            logprobs=pool.logprobs.at[slot, at].set(logprob, **DISTINCT),
            routes=jax.tree.map(lambda x, y: x.at[slot, at].set(y, **DISTINCT), pool.routes, route),
            length=length,
            running=pool.running & ~jnp.isin(token, jnp.array(stop_ids)) & (length < pool.limit),
            next_input=token,
        )
        return done + 1, idled + began - pool.running.sum(), laid_out(network, advanced)

    def unfinished(carry: tuple[int, jax.Array, Pool]) -> jax.Array:
        done, idled, pool = carry
        return pool.running.any() & (done < steps) & (idled < most_idle)

    return laid_out(network, jax.lax.while_loop(unfinished, advance, (0, 0 * began, pool))[2])


def laid_out(network: Network, pool: Pool) -> Pool:
    """The cache is divided. The rest is small and read by the host, so it is replicated."""
    cache = constrain(network.decoding_mesh, pool.cache, KEY_VALUE_AXES[1:])
    return constrain(network.decoding_mesh, pool._replace(cache=[]), ())._replace(cache=cache)
