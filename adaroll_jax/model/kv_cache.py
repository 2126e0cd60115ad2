"""What the layers keep of the tokens so far: keys and values, or a recurrent state."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.attention import KeyValues
from adaroll_jax.model.delta_net import States

LayerCache = KeyValues | States  # by one layer
NOWHERE = 2**30  # plus a number of its own, since a deterministic GPU needs distinct indices


class KVCache(NamedTuple):
    """Each part is stacked over the layers of its kind, and then has a row for each sequence."""

    attention: KeyValues
    recurrent: States | None = None

    @classmethod
    def empty(cls, shape: Architecture, dtype: DTypeLike, rows: int, width: int) -> Self:
        layers, states = len(shape.layers_of_kind(False)), None
        keys = jnp.zeros((layers, rows, shape.kv_heads, width, shape.head_size), dtype)
        if delta := shape.delta:
            states = States(
                jnp.zeros((len(delta.layers), rows, delta.heads, delta.key_size, delta.value_size)),
                jnp.zeros((len(delta.layers), rows, 1, delta.taps - 1, delta.channels), dtype),
            )
        return cls(KeyValues(keys, keys), states)

    @classmethod
    def of_layers(cls, layers: Sequence[LayerCache]) -> Self:
        kinds = ([x for x in layers if isinstance(x, kind)] for kind in (KeyValues, States))
        return cls(*(jax.tree.map(lambda *xs: jnp.stack(xs), *own) for own in kinds if own))

    def by_layer(self) -> list[LayerCache]:
        """The attention layers come first."""
        return [type(part)(*own) for part in self if part for own in zip(*part, strict=True)]

    @property
    def width(self) -> int:
        return self.attention.width

    def after(self, start: Self) -> Self:
        """With the one row of `start`, which these rows were computed after, before each."""

        def joined(first: jax.Array, own: jax.Array) -> jax.Array:
            return jnp.concatenate([jnp.repeat(first, own.shape[1], axis=1), own], axis=-2)

        return self._replace(attention=jax.tree.map(joined, start.attention, self.attention))


def put_in_pages(
    pool: KeyValues, new: KeyValues, table: jax.Array, positions: jax.Array
) -> KeyValues:
    """Writes `new` [R, K, T, D] at `positions` [R, T] of the rows' pages, or nowhere for −1.

    `pool` is [Z, K, N, P, D], and the rows come in the order of its Z replicas.
    """
    replicas, heads, _, size, head_size = pool.keys.shape
    pages = jnp.take_along_axis(table, positions // size, axis=1, mode="clip")
    nowhere = NOWHERE + jnp.arange(positions.size).reshape(positions.shape)
    pages, offsets = jnp.where(positions < 0, nowhere, pages), positions % size

    # Mapped over replicas and heads, so that XLA can see that each device writes only its own.
    @jax.vmap
    @partial(jax.vmap, in_axes=(0, 1, None, None))
    def write(stored: jax.Array, own: jax.Array, pages: jax.Array, offsets: jax.Array) -> jax.Array:
        return stored.at[pages, offsets].set(own, mode="drop", unique_indices=True)

    places = [x.reshape(replicas, -1, positions.shape[1]) for x in (pages, offsets)]
    shape = (replicas, -1, heads, new.width, head_size)
    return jax.tree.map(lambda x, own: write(x, own.reshape(shape), *places), pool, new)
