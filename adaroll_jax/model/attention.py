"""Causal attention that can also read keys and values computed earlier.

Shapes: R rows, T new tokens, S stored tokens, H heads, K key-value heads, D head size, L layers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

# Without this, accelerators round float32 operands. It costs bfloat16 nothing.
PRECISION = jax.lax.Precision.HIGHEST


class KeyValues(NamedTuple):
    """Each is laid out as it is multiplied, so that decoding never transposes the cache."""

    keys: jax.Array  # [L, R, K, D, S]; inside a layer, without L
    values: jax.Array  # [L, R, K, S, D]


class Context(NamedTuple):
    """Tokens that come before the new ones."""

    stored: KeyValues
    lengths: jax.Array  # [R], how many stored positions each new row attends to
    rows: jax.Array | None = None  # [R], the stored row that each new row reads; None: its own


def attend(queries: jax.Array, own: KeyValues, contexts: Sequence[Context]) -> jax.Array:
    """One softmax over the contexts and, causally, the new tokens. [R, H, T, D] in and out."""
    rows, _, length, head_size = queries.shape
    grouped = queries.reshape(rows, own.keys.shape[1], -1, length, head_size)

    spans, masks = [own], [jnp.tri(length, dtype=bool)]
    for stored, lengths, source in contexts:
        spans.append(stored if source is None else KeyValues(*(x[source] for x in stored)))
        masks.append(jnp.arange(stored.keys.shape[-1]) < lengths[:, None, None, None, None])

    def contract(spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.einsum(
            spec, left, right, precision=PRECISION, preferred_element_type=jnp.float32
        )

    # The spans are never joined, which would copy the cache; only their normaliser is shared.
    scores = [
        jnp.where(mask, contract("rkgtd,rkds->rkgts", grouped, span.keys) * head_size**-0.5, -1e30)
        for span, mask in zip(spans, masks, strict=True)
    ]
    peak = jnp.stack([x.max(axis=-1, keepdims=True) for x in scores]).max(axis=0)
    weights = [jnp.exp(x - jax.lax.stop_gradient(peak)) for x in scores]
    total = sum(x.sum(axis=-1, keepdims=True) for x in weights)
    mixed = sum(
        contract("rkgts,rksd->rkgtd", x.astype(queries.dtype), span.values)
        for x, span in zip(weights, spans, strict=True)
    )
    return jnp.asarray(mixed / total, queries.dtype).reshape(queries.shape)
