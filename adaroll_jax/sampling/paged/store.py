"""The cache on the devices, and the programs that move tokens into it, out of it and within it.

Each of Z replicas has its own pages and its own rows of recurrent states. A layer's keys and values
are [Z, K, N, P, D], for N pages of P positions, and its states are [Z, rows, ...]. An index past
the end marks a write that is dropped.
"""

from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from adaroll_jax.model.attention import Context, KeyValues
from adaroll_jax.model.delta_net import States
from adaroll_jax.model.kv_cache import NOWHERE, KVCache, LayerCache, put_in_pages
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import KEY_VALUE_AXES, constrain, row_devices, sharding

Store = list[LayerCache]  # the attention layers, and then the recurrent ones


class Pass(NamedTuple):
    """Tokens to compute, in R rows: the first replica's, then the second's, and so on."""

    tokens: chex.Array  # [R, T]
    at: chex.Array  # [R], the positions that are already cached
    count: chex.Array  # [R], the real tokens; 0 in a spare row
    table: chex.Array  # [R, M], the sequence's pages
    state: chex.Array  # [R], its row of states


class Copies(NamedTuple):
    """Up to C pages or states, each of which may go to several places on any replicas."""

    replica: chex.Array  # [C], of each source
    index: chex.Array  # [C]
    source: chex.Array  # [Z, C], which of them each replica's write takes
    target: chex.Array  # [Z, C]


def layouts(network: Network, store: Any) -> Any:
    def of(layer: LayerCache) -> LayerCache:
        axes = ["rows", "heads"] if isinstance(layer, KeyValues) else ["rows", None, "heads"]
        return jax.tree.map(lambda x: sharding(network.decoding_mesh, x.shape, axes), layer)

    return list(map(of, store))


def laid_out(network: Network, store: Store) -> Store:
    return jax.lax.with_sharding_constraint(store, layouts(network, store))


def empty(network: Network, page: int, states: int, pages: int) -> Store:
    replicas = row_devices(network.decoding_mesh)

    def zeros(layer: LayerCache, x: jax.Array) -> jax.Array:
        is_paged = isinstance(layer, KeyValues)
        sizes = (x.shape[1], pages, page, x.shape[-1]) if is_paged else (states, *x.shape[1:])
        return jnp.zeros((replicas, *sizes), x.dtype)

    layers = KVCache.empty(network.shape, network.dtype, 1, 1).by_layer()
    return laid_out(network, [jax.tree.map(partial(zeros, x), x) for x in layers])


def resized_layer(network: Network, layer: KeyValues, kept: jax.Array) -> LayerCache:
    """With the pages `kept` [Z, N]. It takes one layer, so that there are never two pools."""
    take = jax.vmap(jax.vmap(lambda x, pages: x.at[pages].get(mode="clip"), (0, None)))
    return laid_out(network, [KeyValues(*(take(x, kept) for x in layer))])[0]


def copy(network: Network, store: Store, pages: Copies, states: Copies) -> Store:
    def copied(copies: Copies, x: jax.Array) -> jax.Array:
        """x is [Z, N, ...]. The sum over the replicas hands every source to all of them."""

        def held(replica: jax.Array, own: jax.Array) -> jax.Array:
            return jnp.where(copies.replica == replica, own[copies.index].T, 0).T

        sources = jax.vmap(held)(jnp.arange(len(x)), x).sum(axis=0, dtype=x.dtype)
        return put_rows(x, copies.target, sources[copies.source])

    def of(layer: LayerCache) -> LayerCache:
        if isinstance(layer, States):
            return jax.tree.map(partial(copied, states), layer)
        return jax.tree.map(jax.vmap(partial(copied, pages), 1, 1), layer)

    return laid_out(network, list(map(of, store)))


def read(store: Store, table: jax.Array, state: jax.Array) -> KVCache:
    """The cache of R sequences, each with the pages of `table` [R, M] end to end."""

    def of(layer: LayerCache) -> LayerCache:
        if isinstance(layer, States):
            return take_states(layer, state)
        take = jax.vmap(jax.vmap(lambda x, pages: x[pages], (0, None), 1))
        taken = (take(x, by_replica(table, len(x))) for x in layer)  # [Z, R / Z, K, M, P, D]
        return KeyValues(*(x.reshape(len(table), x.shape[2], -1, x.shape[-1]) for x in taken))

    return KVCache.of_layers(list(map(of, store)))


def prefill(
    network: Network,
    params: Params,
    tokens: jax.Array,
    at: jax.Array,
    count: jax.Array,
    earlier: KVCache | None,
) -> KVCache:
    """The cache of a `Pass`'s own tokens."""
    tokens = constrain(network.mesh, tokens, ["rows"])
    before = earlier and Context(earlier, at, jnp.arange(len(at)))
    own = network.bind(params)(tokens, before, lengths=count).cache
    return constrain(network.mesh, own, KEY_VALUE_AXES)


def write(network: Network, store: Store, new: KVCache, where: Pass) -> Store:
    offsets, count = jnp.arange(new.width), jnp.asarray(where.count)[:, None]
    positions = jnp.where(offsets < count, jnp.asarray(where.at)[:, None] + offsets, -1)
    state = jnp.where(count[:, 0] > 0, where.state, NOWHERE + jnp.arange(len(count)))

    def of(layer: Any, own: Any) -> LayerCache:
        if isinstance(layer, States):
            return put_states(layer, state, own)
        return put_in_pages(layer, own, jnp.asarray(where.table), positions)

    return laid_out(network, list(map(of, store, new.by_layer())))


def take_states(layer: States, rows: jax.Array) -> States:
    """[R, ...], from each replica's own `rows` [R]."""
    take = jax.vmap(lambda x, own: x.at[own].get(mode="clip"))
    return States(*(jax.lax.collapse(take(x, by_replica(rows, len(x))), 0, 2) for x in layer))


def put_states(layer: States, rows: jax.Array, new: States) -> States:
    replicas = len(layer.matrices)
    rows, new = jax.tree.map(partial(by_replica, replicas=replicas), (rows, new))
    return jax.tree.map(lambda x, own: put_rows(x, rows, own), layer, new)


@jax.vmap
def put_rows(x: jax.Array, rows: chex.Array, new: jax.Array) -> jax.Array:
    """Mapped over the replicas, so that XLA can see that each device writes only its own."""
    return x.at[rows].set(new, mode="drop", unique_indices=True)


def by_replica(x: jax.Array, replicas: int) -> jax.Array:
    return x.reshape(replicas, -1, *x.shape[1:])
