"""Causal attention over whole rows, which may follow a prompt.

Shapes: R rows, T new tokens, S stored tokens, H heads, K key-value heads, D head size, L layers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adaroll_jax.model.products import product

LONGEST_MASKED = 256  # tokens. A longer row holds one sequence, and needs no mask.
NO_WINDOW = 2**30
HIDDEN = -1e30  # the score of a key that is out of sight


class KeyValues(NamedTuple):
    """Attention's keys and values. A head's positions are consecutive, as kernels read them."""

    keys: jax.Array  # [L, R, K, S, D]; inside a layer, without L
    values: jax.Array

    @property
    def width(self) -> int:
        return self.keys.shape[-2]


class Context(NamedTuple):
    """The prompts that new rows follow."""

    stored: Any  # a `KVCache`; inside a layer, its own `KeyValues`
    lengths: jax.Array  # [R], how many stored positions each new row attends to
    rows: jax.Array  # [R], the stored row that each new row reads


class Span(NamedTuple):
    """A run of keys and values to attend to, with a mask of those that each query may see."""

    stored: KeyValues
    visible: jax.Array  # [R, T, S], or what broadcasts to it


class Reach(NamedTuple):
    """The queries of each row whose results are wanted, and how far back they see."""

    starts: jax.Array  # [R]
    ends: jax.Array  # [R]
    windows: jax.Array | None  # [R], tokens with the query's own; None if no layer has a window


# (queries [R, H, S, D], their keys and values, …) → the queries' shape. Each row is one sequence.
CausalKernel = Callable[[jax.Array, KeyValues, Reach], jax.Array]


def attend_rows(
    queries: jax.Array,
    own: KeyValues,
    *,
    prompt: Context | None,
    kernel: CausalKernel,
    offsets: jax.Array | None = None,
    lengths: jax.Array | None = None,
    window: jax.Array | None = None,
) -> tuple[jax.Array, KeyValues]:
    """A row is one sequence, of `lengths` [R] tokens and then padding. Or else it holds several
    end to end, and `offsets` [R, T] is a token's index in its own.

    A query sees only the last `window` tokens, its own among them.
    """
    rows, _, width, _ = queries.shape
    if prompt:
        prompt = prompt._replace(stored=KeyValues(*(x[prompt.rows] for x in prompt.stored)))
    if offsets is None and width > LONGEST_MASKED:
        starts = prompt.lengths if prompt else jnp.zeros(rows, jnp.int32)
        ends = starts + (width if lengths is None else lengths)
        reach = Reach(starts, ends, None if window is None else jnp.full(rows, window))
        attend = partial(_after_prompt, kernel, prompt.stored) if prompt else kernel
        return attend(queries, own, reach), own

    offsets = jnp.arange(width)[None] if offsets is None else offsets
    back = jnp.arange(width)[:, None] - jnp.arange(width)
    furthest = offsets if window is None else jnp.minimum(offsets, window - 1)
    spans = [Span(own, (back >= 0) & (back <= furthest[:, :, None]))]
    if prompt:
        ends = prompt.lengths[:, None]
        firsts = None if window is None else ends + offsets + 1 - window
        spans.append(Span(prompt.stored, between(firsts, ends, prompt.stored.width)))
    return plain_attention(queries, spans), own


def _after_prompt(
    kernel: CausalKernel, prompt: KeyValues, queries: jax.Array, own: KeyValues, reach: Reach
) -> jax.Array:
    """Each row's tokens are moved to just after its prompt's, where attention is purely causal."""
    width, starts = own.width, reach.starts

    def joined(first: jax.Array, second: jax.Array) -> jax.Array:
        first = jnp.pad(first, [(0, 0), (0, 0), (0, width), (0, 0)])
        return jax.vmap(partial(jax.lax.dynamic_update_slice_in_dim, axis=1))(first, second, starts)

    no_queries = jnp.zeros_like(queries, shape=(*queries.shape[:2], *prompt.keys.shape[2:]))
    attended = kernel(joined(no_queries, queries), jax.tree.map(joined, prompt, own), reach)
    own_part = partial(jax.lax.dynamic_slice_in_dim, slice_size=width, axis=1)
    return jax.vmap(own_part)(attended, starts)


def plain_attention(queries: jax.Array, spans: Sequence[Span]) -> jax.Array:
    """One softmax over all the spans. They are never joined; only their normaliser is shared."""
    rows, _, length, head_size = queries.shape
    grouped = queries.reshape(rows, spans[0].stored.keys.shape[1], -1, length, head_size)
    scores = [
        jnp.where(
            visible[:, None, None],
            product("rkgtd,rksd->rkgts", grouped, stored.keys) * head_size**-0.5,
            HIDDEN,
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


def between(starts: jax.Array | None, ends: jax.Array, width: int) -> jax.Array:
    """A mask [R, T, width] of the positions from `starts` to before `ends`, both [R, T or 1]."""
    position = jnp.arange(width)
    before = position < ends[..., None]
    return before if starts is None else before & (position >= starts[..., None])
