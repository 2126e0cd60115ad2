"""The gated delta rule (arXiv 2412.06464): a matrix S that learns to map keys to values.

    S ← α·S,   u = β·(v − kS),   S ← S + kᵀu,   output = qS

Shapes: R rows, H heads, T tokens, N chunks of C tokens, K a key's size, V a value's.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.model.products import product

CHUNK = 64


class Inputs(NamedTuple):
    """A token whose `log_decay` and `rate` are 0 leaves the state as it is."""

    queries: jax.Array  # [R, H, T, K]
    keys: jax.Array
    values: jax.Array  # [R, H, T, V]
    log_decay: jax.Array  # [R, H, T, 1], log α
    rate: jax.Array  # [R, H, T, 1], β


def one_token(inputs: Inputs, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output [R, H, 1, V] and the next state [R, H, K, V]. It reads the state twice."""
    query, key = (x.astype(jnp.float32).swapaxes(2, 3) for x in inputs[:2])
    state = jnp.exp(inputs.log_decay) * state
    asked, known = ((x * state).sum(axis=2, keepdims=True) for x in (query, key))
    written = inputs.rate * (inputs.values - known)
    return asked + (query * key).sum(axis=2, keepdims=True) * written, state + key * written


@jax.custom_jvp
def _inverse(matrix: jax.Array) -> jax.Array:
    """Of I plus the part below the diagonal, by blocks that double in size.

    With X the inverse of the diagonal blocks and C the blocks between pairs of them, the pairs'
    inverse is X − XCX. LAPACK's batched solve would deadlock when a CPU's threads all call it.
    """
    index, size = np.arange(matrix.shape[-1]), 1
    inverse = jnp.broadcast_to(jnp.eye(len(index)), matrix.shape)
    while size < len(index):
        block = index // size
        between = jnp.where((block[:, None] == block + 1) & (block % 2 == 0), matrix, 0)
        inverse -= between if size == 1 else _sandwiched(inverse, between)
        size *= 2
    return inverse


@_inverse.defjvp
def _inverse_slope(
    given: tuple[jax.Array], slopes: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*given)
    return inverse, -_sandwiched(inverse, jnp.tril(slopes[0], -1))


def _sandwiched(outer: jax.Array, inner: jax.Array) -> jax.Array:
    exactly = partial(jnp.matmul, precision="highest")
    return exactly(exactly(outer, inner), outer)


def in_chunks(
    inputs: Inputs, first: jax.Array, restarts: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Outputs [R, H, T, V] and the last state. Where `restarts` [R, T], the state is `first` again.

    With D[i, j] the decay from token j to token i, and g[i] that from the state S before them,
    a chunk's u solve (I + β·D∘kkᵀ below the diagonal)·u = β·(v − g·kS). So only S is sequential.
    """
    length, dtype = inputs.rate.shape[2], inputs.values.dtype
    size = -(-length // -(-length // CHUNK))  # chunks of even size leave the least padding

    def chunked(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -length % size), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, x.shape[-1]), 2, 0)

    def times(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        return product(subscripts, left.astype(dtype), right.astype(dtype))

    queries, keys, values, log_decay, rate = map(chunked, inputs)
    starts = jnp.zeros((1, length), bool) if restarts is None else restarts
    sequence = chunked(starts[:, None, :, None]).cumsum(axis=3)  # 0 goes on from the last chunk
    reaches = (sequence == sequence.mT) & jnp.tri(size, dtype=bool)
    own_decay = jnp.where(reaches, log_decay.mT, 0).sum(axis=-1, keepdims=True)  # log g
    between = jnp.exp(jnp.where(reaches, own_decay - own_decay.mT, -jnp.inf))
    key_keys, query_keys = (between * times("nrhik,nrhjk->nrhij", x, keys) for x in (keys, queries))
    solver = rate.mT * _inverse(rate * key_keys)

    def chunk(state: jax.Array, sliced: Any) -> tuple[jax.Array, jax.Array]:
        queries, keys, values, solver, query_keys, decay, to_end, is_new = sliced

        def read(x: jax.Array) -> jax.Array:
            found = times("rhck,rhkv->rhcv", x, state)
            if restarts is not None:
                found = jnp.where(is_new, times("rhck,rhkv->rhcv", x, first), found)
            return decay * found

        written = times("rhij,rhjv->rhiv", solver, values - read(keys))
        output = read(queries) + times("rhij,rhjv->rhiv", query_keys, written)
        kept = decay[:, :, -1:] * jnp.where(is_new[:, :, -1:], first, state)
        return kept + times("rhck,rhcv->rhkv", keys * to_end, written), output.astype(dtype)

    decays = (jnp.exp(own_decay), between[..., -1, :, None], sequence > 0)
    last, outputs = jax.lax.scan(chunk, first, (queries, keys, values, solver, query_keys, *decays))
    outputs = jnp.moveaxis(outputs, 0, 2).reshape(*first.shape[:2], -1, first.shape[-1])
    return outputs[:, :, :length], last
