"""Causal attention in blocks of queries and keys, for a device that has no fused kernel.

Only one block's scores exist at a time, and the backward pass computes them again. The loops skip
the blocks that come after a query, before its window, or outside a row's real tokens.

Shapes: N blocks of B tokens, and Q = G·B queries in a block, for the G heads that share their keys.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from adaroll_jax.model.attention import HIDDEN, NO_WINDOW, KeyValues, Reach
from adaroll_jax.model.products import entry_at, product

KEPT = "attended"  # names what a rematerialised layer should keep, since it is small and slow


class _Row(NamedTuple):
    queries: jax.Array  # [N, K, Q, D], scaled
    keys: jax.Array  # [N, K, B, D]
    values: jax.Array
    start: jax.Array
    end: jax.Array
    window: jax.Array

    @property
    def size(self) -> int:
        return self.keys.shape[-2]

    def over_queries(self, body: Any, first: Any) -> Any:
        return jax.lax.fori_loop(self.start // self.size, -(-self.end // self.size), body, first)

    def over_keys(self, block: jax.Array, body: Any, first: Any) -> Any:
        """Over the blocks that this block of queries sees."""
        earliest = jnp.maximum(block * self.size - self.window + 1, 0) // self.size
        return jax.lax.fori_loop(earliest, block + 1, body, first)

    def scores(self, queries: jax.Array, blocks_back: jax.Array, keys: jax.Array) -> jax.Array:
        """[K, B, Q]. With the keys first, no product has to transpose an array of this size."""
        size, count = self.size, queries.shape[1]
        back = blocks_back * size + jnp.arange(count) % size - jnp.arange(size)[:, None]
        scores = product("kbd,kqd->kbq", keys, queries)
        return jnp.where((back >= 0) & (back < self.window), scores, HIDDEN)


def blocked_attention(queries: jax.Array, own: KeyValues, reach: Reach, *, size: int) -> jax.Array:
    """A `CausalKernel` with blocks of `size` tokens."""
    (rows, heads, width, head_size), kv_heads = queries.shape, own.keys.shape[1]

    def in_blocks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -width % size), (0, 0)])
        x = jnp.moveaxis(x.reshape(rows, x.shape[1], -1, size, head_size), 2, 1)
        return x.reshape(*x.shape[:2], kv_heads, -1, head_size)

    windows = jnp.full(rows, NO_WINDOW) if reach.windows is None else reach.windows
    arrays = map(in_blocks, (queries * head_size**-0.5, *own))
    attended = _attend(_Row._make([*arrays, reach.starts, reach.ends, windows]))
    attended = attended.reshape(rows, -1, heads, size, head_size).swapaxes(1, 2)
    return attended.reshape(rows, heads, -1, head_size)[:, :, :width]


@jax.custom_vjp
def _attend(rows: _Row) -> jax.Array:
    return _keeping(rows)[0]


def _keeping(rows: _Row) -> tuple[jax.Array, Any]:
    attended, normalisers = (checkpoint_name(x, KEPT) for x in jax.lax.map(_forward, rows))
    return attended, (rows, attended, normalisers)


def _forward(row: _Row) -> tuple[jax.Array, jax.Array]:
    """What each query attends to [N, K, Q, D], and the log of its normaliser [N, K, Q]."""
    _, heads, count, head_size = row.queries.shape

    def of_queries(block: jax.Array, results: Any) -> Any:
        queries = entry_at(row.queries, block)

        def add_keys(other: jax.Array, sums: Any) -> Any:
            earlier_peak, total, mixed = sums
            scores = row.scores(queries, block - other, entry_at(row.keys, other))
            peak = jnp.maximum(earlier_peak, scores.max(axis=1))
            weights, kept = jnp.exp(scores - peak[:, None]), jnp.exp(earlier_peak - peak)
            values = entry_at(row.values, other).swapaxes(1, 2)
            new = product("kdb,kbq->kdq", values, weights.astype(values.dtype))
            return peak, kept * total + weights.sum(axis=1), kept[:, None] * mixed + new

        nothing = jnp.zeros((heads, count))
        first = (nothing + HIDDEN, nothing, jnp.zeros((heads, head_size, count)))
        peak, total, mixed = row.over_keys(block, add_keys, first)
        attended = (mixed / total[:, None]).swapaxes(1, 2).astype(queries.dtype)
        return jax.tree.map(partial(_put, index=block), results, (attended, peak + jnp.log(total)))

    empty = jnp.zeros_like(row.queries), jnp.zeros(row.queries.shape[:-1])
    return row.over_queries(of_queries, empty)


def _backward(given: tuple[_Row, jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
    """The gradients for one row's queries, keys and values."""
    row, attended, normalisers, cotangents = given
    dtype, (_, heads, count, head_size) = row.queries.dtype, row.queries.shape
    means = (attended.astype(jnp.float32) * cotangents).sum(axis=-1)  # of the weights' gradient

    def of_queries(block: jax.Array, gradients: Any) -> Any:
        arrays = (row.queries, cotangents, normalisers, means)
        queries, cotangent, normaliser, mean = (entry_at(x, block) for x in arrays)

        def add_keys(other: jax.Array, sums: Any) -> Any:
            own, for_keys, for_values = sums
            keys, values = entry_at(row.keys, other), entry_at(row.values, other)
            weights = jnp.exp(row.scores(queries, block - other, keys) - normaliser[:, None])
            for_weights = product("kbd,kqd->kbq", values, cotangent)
            for_scores = (weights * (for_weights - mean[:, None])).astype(dtype)

            def added(total: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
                return _put(
                    total, entry_at(total, other) + product("kbq,kqd->kbd", left, right), other
                )

            return (
                own + product("kdb,kbq->kdq", keys.swapaxes(1, 2), for_scores),
                added(for_keys, for_scores, queries),
                added(for_values, weights.astype(dtype), cotangent),
            )

        first = (jnp.zeros((heads, head_size, count)), *gradients[1:])
        own, *others = row.over_keys(block, add_keys, first)
        return _put(gradients[0], own.swapaxes(1, 2), block), *others

    totals = row.over_queries(of_queries, tuple(jnp.zeros(x.shape) for x in row[:3]))
    return tuple(x.astype(dtype) for x in totals)


def _gradient(kept: Any, cotangents: jax.Array) -> tuple[_Row]:
    return (_Row._make([*jax.lax.map(_backward, (*kept, cotangents)), None, None, None]),)


_attend.defvjp(_keeping, _gradient)
_put = partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
