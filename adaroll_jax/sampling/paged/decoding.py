"""The program that decodes. Only the cache stays on the devices between two of its calls."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from adaroll_jax.model.decoder import DecodingWeights, next_logits
from adaroll_jax.model.delta_net import States
from adaroll_jax.model.kv_cache import NOWHERE
from adaroll_jax.model.network import Network
from adaroll_jax.model.sharding import constrain
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.paged.store import Store, laid_out, put_states, take_states

LATER_TURN = 2**31 - 1  # folded into a key, where no token has that position


class Slots(NamedTuple):
    """S jobs: the first replica's, then the second's, and so on. An idle slot has none `left`."""

    table: chex.Array  # [S, M], its pages, with room for the tokens to come
    seed: chex.Array  # [S, 6]
    state: chex.Array  # [S], its row of recurrent states
    at: chex.Array  # [S], the positions that are cached
    next_input: chex.Array  # [S]
    length: chex.Array  # [S], of its reply so far
    left: chex.Array  # [S], the most tokens that it may still take


class Decoded(NamedTuple):
    """What one call adds to each slot's reply."""

    added: jax.Array  # [S]
    tokens: jax.Array  # [steps, S], of which a slot's first `added` are real
    logprobs: jax.Array
    routes: jax.Array | None  # in a mixture of experts


class _Progress(NamedTuple):
    cache: Store  # with the slots' own states
    decoded: Decoded
    next_input: jax.Array
    running: jax.Array
    steps: jax.Array
    idled: jax.Array  # the slot-steps of the jobs that have ended


def decode(
    store: Store,
    weights: DecodingWeights,
    slots: Slots,
    most_idle: jax.Array,
    *,
    network: Network,
    distribution: TokenDistribution,
    stop_ids: tuple[int, ...],
    steps: int,
) -> tuple[Store, Decoded]:
    """Advances the slots by `steps` tokens, or until `most_idle` slot-steps have idled."""
    mesh, began, size = network.decoding_mesh, jnp.asarray(slots.left) > 0, jnp.size(slots.left)
    job_keys, table = jax.vmap(_key_of)(slots.seed), jnp.asarray(slots.table)
    state = jnp.where(began, slots.state, NOWHERE + jnp.arange(size))

    def advance(now: _Progress) -> _Progress:
        count, *tables = now.decoded
        keys = jax.vmap(jax.random.fold_in)(job_keys, slots.length + count)
        positions = jnp.where(now.running, slots.at + count, -1)
        # Pinned as replicated, or their division by rows would spread back into all the rest.
        inputs, positions, keys = constrain(mesh, (now.next_input, positions, keys), ())
        logits, cache, route = next_logits(network, weights, inputs, now.cache, table, positions)
        drawn = constrain(mesh, distribution.sample(logits, keys), ["rows"])
        # These are all that replicas exchange.
        token, *others = constrain(mesh, (*drawn, route), ())

        tables = jax.tree.map(lambda x, new: x.at[now.steps].set(new), tables, [token, *others])
        count += now.running
        running = now.running & ~jnp.isin(token, jnp.array(stop_ids)) & (count < slots.left)
        idled = now.idled + (began & ~running).sum()
        rest = constrain(mesh, (Decoded(count, *tables), token, running, now.steps + 1, idled), ())
        return _Progress(cache, *rest)

    def unfinished(now: _Progress) -> jax.Array:
        return now.running.any() & (now.steps < steps) & (now.idled < most_idle)

    tokens, zero = jnp.zeros((steps, size), jnp.int32), jnp.zeros((), jnp.int32)
    routes = tokens if network.shape.routing else None
    nothing = Decoded(tokens[0], tokens, tokens.astype(jnp.float32), routes)
    cache = [_states_of(slots, x) if isinstance(x, States) else x for x in store]
    first = _Progress(cache, nothing, jnp.asarray(slots.next_input), began, zero, zero)
    last = jax.lax.while_loop(unfinished, advance, first)
    store = [
        put_states(old, state, new) if isinstance(old, States) and isinstance(new, States) else new
        for old, new in zip(store, last.cache, strict=True)
    ]
    return laid_out(network, store), constrain(mesh, last.decoded, ())


def _states_of(slots: Slots, layer: States) -> States:
    """A sequence with nothing cached yet has a stale row."""
    has_past = jnp.asarray(slots.at)[:, None, None, None] > 0
    taken = take_states(layer, jnp.asarray(slots.state))
    return States(*(jnp.where(has_past, x, 0) for x in taken))


def _key_of(seed: jax.Array) -> jax.Array:
    first, *others, turn = seed
    key = functools.reduce(jax.random.fold_in, others, jax.random.key(first))
    return jnp.where(turn > 0, functools.reduce(jax.random.fold_in, (LATER_TURN, turn), key), key)
