"""Causal attention: over whole rows that may follow a prompt, or for one token over a cache.

Shapes: R rows, T new tokens, S stored tokens, H heads, K key-value heads, D head size, L layers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from adaroll_jax.model.products import product


class KeyValues(NamedTuple):
    """Attention's keys and values. A head's positions are consecutive, as kernels read them."""

    keys: jax.Array  # [L, R, K, S, D]; inside a layer, without L
    values: jax.Array

    @property
    def width(self) -> int:
        return self.keys.shape[-2]

    def widened(self, width: int) -> Self:
        more = [(0, 0)] * (self.keys.ndim - 2) + [(0, width - self.width), (0, 0)]
        return jax.tree.map(lambda x: jnp.pad(x, more), self)

    def written(self, new: Self, rows: jax.Array, at: jax.Array, count: jax.Array) -> Self:
        """One layer's, with the first `count` [R] positions of `new` in `rows`, from `at`."""
        offset = jnp.arange(new.width)
        positions = jnp.where(offset < count[:, None], at[:, None] + offset, self.width)
        index = (rows[:, None], slice(None), positions)
        return jax.tree.map(lambda x, y: x.at[index].set(y.swapaxes(1, 2), mode="drop"), self, new)


class Context(NamedTuple):
    """The prompts that new rows follow."""

    stored: Any  # a `KVCache`; inside a layer, its own `KeyValues`
    lengths: jax.Array  # [R], how many stored positions each new row attends to
    rows: jax.Array  # [R], the stored row that each new row reads


class Span(NamedTuple):
    """A run of keys and values to attend to, with a mask of those that each query may see."""

    stored: KeyValues
    visible: jax.Array  # [R, T, S], or what broadcasts to it


Kernel = Callable[[jax.Array, Sequence[Span]], jax.Array]  # queries [R, H, T, D] → the same shape
# (queries [R, H, 1, D], the cache, each row's live length [R]) → the queries' shape
CacheKernel = Callable[[jax.Array, KeyValues, jax.Array], jax.Array]


def attend_rows(
    queries: jax.Array,
    own: KeyValues,
    *,
    offsets: jax.Array,
    prompt: Context | None,
    kernel: Kernel,
    window: jax.Array | None = None,
) -> tuple[jax.Array, KeyValues]:
    """A row holds sequences end to end, and `offsets` [R, T] is a token's index in its own.

    A query sees only the last `window` tokens, its own among them.
    """
    back = jnp.arange(offsets.shape[1])[:, None] - jnp.arange(offsets.shape[1])
    reach = offsets if window is None else jnp.minimum(offsets, window - 1)
    spans = [Span(own, (back >= 0) & (back <= reach[:, :, None]))]
    if prompt is not None:
        stored = KeyValues(*(x[prompt.rows] for x in prompt.stored))
        ends = prompt.lengths[:, None]
        starts = None if window is None else ends + offsets + 1 - window
        spans.append(Span(stored, _between(starts, ends, stored)))
    return kernel(queries, spans), own


def attend_cache(
    queries: jax.Array,
    own: KeyValues,
    *,
    cache: KeyValues,
    at: jax.Array,
    kernel: CacheKernel,
    window: int | None = None,
) -> tuple[jax.Array, KeyValues]:
    """Writes each row's one token to `cache` at `at` [R], and attends up to there."""

    def written(stored: jax.Array, new: jax.Array, at: jax.Array) -> jax.Array:
        return stored.at[at].set(new[0], mode="drop", unique_indices=True)

    # Mapped over rows and heads, so that XLA can see that each device writes only its own.
    write = jax.vmap(jax.vmap(written, (0, 0, None)))
    cache = KeyValues(*(write(stored, new, at) for stored, new in zip(cache, own, strict=True)))
    ends = jnp.where(at < cache.width, at + 1, 1)  # an idle slot's position is past the end
    if window is None or window >= cache.width:
        return kernel(queries, cache, ends), cache
    visible = _between(ends[:, None] - window, ends[:, None], cache)
    return plain_attention(queries, [Span(cache, visible)]), cache


def plain_cache_attention(queries: jax.Array, cache: KeyValues, lengths: jax.Array) -> jax.Array:
    """Reads the whole cache, and masks what is past each row's length."""
    return plain_attention(queries, [Span(cache, _between(None, lengths[:, None], cache))])


def plain_attention(queries: jax.Array, spans: Sequence[Span]) -> jax.Array:
    """One softmax over all the spans. They are never joined; only their normaliser is shared."""
    rows, _, length, head_size = queries.shape
    grouped = queries.reshape(rows, spans[0].stored.keys.shape[1], -1, length, head_size)
    scores = [
        jnp.where(
            visible[:, None, None],
            product("rkgtd,rksd->rkgts", grouped, stored.keys) * head_size**-0.5,
            -1e30,
        )
        for stored, visible in spans
    ]
    peak = jnp.stack([jax.lax.stop_gradient(x).max(axis=-1, keepdims=True) for x in scores])
    weights = [jnp.exp(x - peak.max(axis=0)) for x in scores]
    total = sum(x.sum(axis=-1, keepdims=True) for x in weights)
    mixed = sum(
        product("rkgts,rksd->rkgtd", x.astype(queries.dtype), span.stored.values)
        for x, span in zip(weights, spans, strict=True)
    )
    return jnp.asarray(mixed / total, queries.dtype).reshape(queries.shape)


def _between(starts: jax.Array | None, ends: jax.Array, stored: KeyValues) -> jax.Array:
    """A mask [R, T, S] of the stored positions from `starts` to before `ends`, both [R, T or 1]."""
    position = jnp.arange(stored.width)
    before = position < ends[..., None]
    return before if starts is None else before & (position >= starts[..., None])
