"""Attention for one token of each row, over a cache that is kept in pages.

The functions here see one device's part: R rows, and a pool [K, N, P, D] of N pages of P positions.
A row of the table [R, M] lists a sequence's pages in order, and `ends` [R] counts its positions.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from adaroll_jax.model.attention import HIDDEN, KeyValues, Span, between, plain_attention
from adaroll_jax.model.products import product

BYTES_AT_ONCE = 2**19  # of keys, on a CPU, whose own cache should hold them

# (queries [R, H, D], the pool, the table, the ends) → the queries' shape. An idle row ends at 0.
PagedKernel = Callable[[jax.Array, KeyValues, jax.Array, jax.Array], jax.Array]


class _Softmax(NamedTuple):
    """Each query's running sums, with G queries for each key-value head."""

    queries: jax.Array  # [K, R, G, D], scaled
    peak: jax.Array  # [K, R, G], the highest score so far
    total: jax.Array  # [K, R, G], of the weights, which are exp(score − peak)
    mixed: jax.Array  # [K, R, G, D], of the values times their weights

    @classmethod
    def of(cls, queries: jax.Array, kv_heads: int) -> Self:
        rows, _, head_size = queries.shape
        grouped = queries.reshape(rows, kv_heads, -1, head_size).swapaxes(0, 1) * head_size**-0.5
        nothing = jnp.zeros(grouped.shape[:-1])
        return cls(grouped, nothing + HIDDEN, nothing, jnp.zeros(grouped.shape))

    def after(self, pages: KeyValues, owner: jax.Array, filled: jax.Array) -> Self:
        """Each of C pages meets the queries of the row `owner` [C], at its `filled` positions."""
        dtype, is_own = self.queries.dtype, owner == jnp.arange(self.queries.shape[1])[:, None]
        visible = jnp.arange(pages.width) < filled[:, None, None]
        scores = product("kcgd,kcpd->kcgp", self.queries[:, owner], pages.keys)
        scores = jnp.where(visible, scores, HIDDEN)

        def by_row(x: jax.Array, elsewhere: float) -> jax.Array:
            return jnp.where(is_own[:, :, None], x[:, None], elsewhere)  # [K, R, C, G]

        peak = jnp.maximum(self.peak, by_row(scores.max(axis=-1), HIDDEN).max(axis=2))
        weights = jnp.where(visible, jnp.exp(scores - peak[:, owner, :, None]), 0)
        parts = product("kcgp,kcpd->kcgd", weights.astype(dtype), pages.values)
        # A product adds up each row's pages, since a deterministic GPU scatters one at a time.
        new = product("rc,kcgd->krgd", is_own.astype(dtype), parts.astype(dtype))
        kept, total = jnp.exp(self.peak - peak), by_row(weights.sum(axis=-1), 0).sum(axis=2)
        return self._replace(
            peak=peak, total=kept * self.total + total, mixed=kept[..., None] * self.mixed + new
        )

    def attended(self) -> jax.Array:
        attended = (self.mixed / jnp.maximum(self.total, 1)[..., None]).swapaxes(0, 1)
        return jax.lax.collapse(attended, 1, 3).astype(self.queries.dtype)


def over_the_pool(
    queries: jax.Array, pool: KeyValues, table: jax.Array, ends: jax.Array
) -> jax.Array:
    """Reads every page where it lies, even an empty one. No two rows may share a page."""
    (heads, count, size, _), (rows, most) = pool.keys.shape, table.shape
    filled = jnp.clip(ends[:, None] - size * jnp.arange(most), 0, size)
    pages = jnp.where(filled > 0, table, count + jnp.arange(table.size).reshape(rows, most))

    def by_page(x: jax.Array) -> jax.Array:
        return jnp.zeros(count, jnp.int32).at[pages].set(x, mode="drop", unique_indices=True)

    owner = by_page(jnp.arange(rows)[:, None])
    return _Softmax.of(queries, heads).after(pool, owner, by_page(filled)).attended()


def over_live_pages(
    queries: jax.Array, pool: KeyValues, table: jax.Array, ends: jax.Array
) -> jax.Array:
    """Gathers the pages that are in use, a few at a time. The pool's size changes no result."""
    heads, _, size, head_size = pool.keys.shape
    page_bytes = heads * size * head_size * pool.keys.itemsize
    at_once, counts = min(math.ceil(BYTES_AT_ONCE / page_bytes), table.size), -(-ends // size)
    lasts = counts.cumsum()

    def add(turn: jax.Array, sums: _Softmax) -> _Softmax:
        entry = turn * at_once + jnp.arange(at_once)  # in all the rows' lists, joined
        row = (entry[:, None] >= lasts[:-1]).sum(axis=1)
        place = entry - (lasts - counts)[row]
        pages = _gathered(pool, table.at[row, place].get(mode="clip"))
        return sums.after(pages, row, ends[row] - place * size)

    first = _Softmax.of(queries, heads)
    return jax.lax.fori_loop(0, -(-lasts[-1] // at_once), add, first).attended()


def over_a_window(
    queries: jax.Array, pool: KeyValues, table: jax.Array, ends: jax.Array, *, window: int
) -> jax.Array:
    """Gathers only the pages that hold each row's last `window` positions."""
    size = pool.width
    first = jnp.maximum(ends - window, 0)[:, None] // size
    places = first + jnp.arange(-(-(window - 1) // size) + 1)
    pages = _gathered(pool, jnp.take_along_axis(table, places, axis=1, mode="clip"))
    seen = jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 2, 4), pages)
    ends = ends[:, None] - first * size
    span = Span(seen, between(ends - window, ends, seen.width))
    return plain_attention(queries[:, :, None], [span])[:, :, 0]


def _gathered(pool: KeyValues, pages: jax.Array) -> KeyValues:
    heads = jnp.arange(len(pool.keys)).reshape(-1, *[1] * pages.ndim)
    return jax.tree.map(lambda x: x.at[heads, pages].get(mode="promise_in_bounds"), pool)
