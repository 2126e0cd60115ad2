"""Attention for one token of each row, over a cache that is kept in pages.

The functions here see one device's part: R rows, and a pool [K, N, P, D] of N pages of P positions.
A row of the table [R, M] lists a sequence's pages in order, and `ends` [R] counts its positions.
G queries share each key-value head.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from adaroll_jax.model.attention import HIDDEN, KeyValues, Span, between, plain_attention
from adaroll_jax.model.products import entry_at, product

# (queries [R, H, D], the pool, the table, the ends) → the queries' shape. An idle row ends at 0.
PagedKernel = Callable[[jax.Array, KeyValues, jax.Array, jax.Array], jax.Array]


def over_the_pool(
    queries: jax.Array, pool: KeyValues, table: jax.Array, ends: jax.Array
) -> jax.Array:
    """Each page meets its owner's queries where it lies, even if empty. No rows may share one."""
    (heads, count, size, head_size), (rows, most) = pool.keys.shape, table.shape
    filled = jnp.clip(ends[:, None] - size * jnp.arange(most), 0, size)
    pages = jnp.where(filled > 0, table, count + jnp.arange(table.size).reshape(rows, most))

    def by_page(x: jax.Array) -> jax.Array:
        return jnp.zeros(count, jnp.int32).at[pages].set(x, mode="drop", unique_indices=True)

    dtype, owner = queries.dtype, by_page(jnp.arange(rows)[:, None])
    is_own = owner == jnp.arange(rows)[:, None]

    def by_row(x: jax.Array, elsewhere: float) -> jax.Array:
        return jnp.where(is_own[:, :, None], x[:, None], elsewhere)  # [K, R, N, G]

    grouped = queries.reshape(rows, heads, -1, head_size).swapaxes(0, 1) * head_size**-0.5
    visible = jnp.arange(size) < by_page(filled)[:, None, None]
    scores = jnp.where(visible, product("kngd,knpd->kngp", grouped[:, owner], pool.keys), HIDDEN)
    peak = by_row(scores.max(axis=-1), HIDDEN).max(axis=2)
    weights = jnp.where(visible, jnp.exp(scores - peak[:, owner, :, None]), 0)
    parts = product("kngp,knpd->kngd", weights.astype(dtype), pool.values)
    # A product adds up each row's pages, since a deterministic GPU scatters one at a time.
    mixed = product("rn,kngd->krgd", is_own.astype(dtype), parts.astype(dtype))
    total = by_row(weights.sum(axis=-1), 0).sum(axis=2)
    attended = (mixed / jnp.maximum(total, 1)[..., None]).swapaxes(0, 1)
    return attended.reshape(queries.shape).astype(dtype)


def over_live_pages(
    queries: jax.Array, pool: KeyValues, table: jax.Array, ends: jax.Array
) -> jax.Array:
    """Walks through each row's pages, for a CPU, where a gather would copy them all first."""
    heads, _, _, head_size = pool.keys.shape
    grouped = queries.astype(jnp.float32).reshape(len(table), heads, -1, head_size)
    attended = _of_each_row(grouped * head_size**-0.5, pool, table, ends)
    # This compiles the loops as one kernel. Otherwise each page takes a dozen dispatches.
    # It needs `Network.compiler_options`, which keep the sums out of the products' library.
    attended = set_xla_metadata(attended, xla_cpu_small_call="true", inlineable="false")
    return attended.reshape(queries.shape).astype(queries.dtype)


@jax.jit
def _of_each_row(
    queries: jax.Array, pool: KeyValues, table: jax.Array, ends: jax.Array
) -> jax.Array:
    return jax.lax.map(lambda row: _of_one_row(pool, *row), (queries, table, ends))


def _of_one_row(pool: KeyValues, queries: jax.Array, pages: jax.Array, end: jax.Array) -> jax.Array:
    """An online softmax, for queries [K, G, D]."""
    size = pool.width

    def add_page(place: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        earlier_peak, total, mixed = sums
        keys, values = (entry_at(x, entry_at(pages, place), 1).astype(jnp.float32) for x in pool)
        # A query at a time: XLA can put a product with a vector in that kernel, but no other.
        scores = jnp.stack(
            [product("kd,kpd->kp", x, keys) for x in jnp.unstack(queries, axis=1)], 1
        )
        scores = jnp.where(jnp.arange(size) < end - place * size, scores, HIDDEN)
        peak = jnp.maximum(earlier_peak, scores.max(axis=-1))
        weights, kept = jnp.exp(scores - peak[..., None]), jnp.exp(earlier_peak - peak)
        new = (weights[..., None] * values[:, None]).sum(axis=2)
        return peak, kept * total + weights.sum(axis=-1), kept[..., None] * mixed + new

    nothing = jnp.zeros(queries.shape[:-1])
    first = (nothing + HIDDEN, nothing, jnp.zeros_like(queries))
    _, total, mixed = jax.lax.fori_loop(0, -(-end // size), add_page, first)
    return mixed / jnp.maximum(total, 1)[..., None]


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
