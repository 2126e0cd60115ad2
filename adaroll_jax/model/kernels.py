"""Each device's attention kernels. An accelerator's keep no scores, and read only live keys."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adaroll_jax.base.errors import InputError
from adaroll_jax.model.attention import (
    CacheKernel,
    Kernel,
    KeyValues,
    Span,
    plain_attention,
    plain_cache_attention,
)
from adaroll_jax.model.products import product
from adaroll_jax.model.sharding import sharding

TILE = 128
SHORTEST_BLOCK, MOST_BLOCKS = 256, 5  # of queries, on a CPU. Each block is compiled.
LANES = 16  # the numbers in a CPU's widest vector


class Kernels(NamedTuple):
    """How attention is computed: for whole rows, and for a token over the cache."""

    rows: Kernel = plain_attention
    cache: CacheKernel = plain_cache_attention
    reads_live_cache: bool = False  # if so, a wide cache costs no time


def choose_kernels(
    name: str,
    dtype: jnp.dtype,
    head_size: int,
    mesh: jax.sharding.Mesh,
    decoding_mesh: jax.sharding.Mesh,
) -> Kernels:
    """Those that `Model.attention` selects."""
    device = mesh.devices.flat[0]
    if name == "auto" and device.platform == "tpu" and dtype == jnp.bfloat16:
        paged = partial(paged_attention, mesh=decoding_mesh)
        return Kernels(partial(splash_attention, mesh=mesh), paged, head_size % TILE == 0)
    obstacle = _why_not_cudnn(device, dtype, head_size)
    if name == "cudnn" and obstacle:
        raise InputError(f"Model.attention = 'cudnn' needs {obstacle}: use 'plain'")
    if name == "auto" and device.platform == "cpu":
        return Kernels(blocked_attention, unpacked_cache_attention)
    if name == "plain" or obstacle:
        return Kernels()
    fused = Kernels(
        partial(cudnn_attention, mesh=mesh),
        partial(cudnn_cache_attention, mesh=decoding_mesh),
        True,
    )
    # Earlier releases ask cuDNN for the mask's gradient too, which is as large as the scores.
    is_worth_it = name == "cudnn" or jax.__version_info__ >= (0, 11, 1)
    return fused if is_worth_it else fused._replace(rows=plain_attention)


def _why_not_cudnn(device: jax.Device, dtype: jnp.dtype, head_size: int) -> str:
    if device.platform != "gpu" or dtype != jnp.bfloat16:
        return f"a GPU and bfloat16, not a {device.platform.upper()} and {dtype.name}"
    # An AMD card gives a name here, such as "gfx942".
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    largest = 0 if not major.isdigit() or int(major) < 8 else 128 if major == "8" else 256
    if head_size > largest or head_size % 8:
        return "heads of a multiple of 8, up to 128 on Ampere or Ada, and up to 256 from Hopper on"
    return ""


def blocked_attention(queries: jax.Array, spans: Sequence[Span]) -> jax.Array:
    """Long rows go in blocks of queries, which skip the keys that come after them."""
    (own, visible), *earlier = spans
    length, parts = queries.shape[2], []
    blocks = min(max(length // SHORTEST_BLOCK, 1), MOST_BLOCKS)
    for start, end in itertools.pairwise(length * n // blocks for n in range(blocks + 1)):
        seen = [Span(KeyValues(*(x[:, :, :end] for x in own)), visible[:, start:end, :end])]
        seen += [Span(x, mask if mask.shape[1] == 1 else mask[:, start:end]) for x, mask in earlier]
        parts.append(plain_attention(queries[:, :, start:end], seen))
    return jnp.concatenate(parts, axis=2)


def unpacked_cache_attention(queries: jax.Array, cache: KeyValues, lengths: jax.Array) -> jax.Array:
    """A CPU's product would repack all the keys for a few queries, so a loop takes the scores."""
    rows, heads, width, size = cache.keys.shape
    if queries.shape[1] == heads:  # for a single query, the product repacks nothing
        return plain_cache_attention(queries, cache, lengths)
    grouped = queries.astype(jnp.float32).reshape(rows, heads, -1, 1, size) * size**-0.5
    keys, step = cache.keys[:, :, None], math.gcd(size, LANES)
    terms = (grouped[..., n : n + step] * keys[..., n : n + step] for n in range(0, size, step))
    scores = jnp.sum(sum(terms), axis=-1)  # in two stages, since XLA would write out a longer sum
    weights = jax.nn.softmax(
        jnp.where(jnp.arange(width) < lengths[:, None, None, None], scores, -1e30)
    )
    mixed = product("rkgs,rksd->rkgd", weights.astype(queries.dtype), cache.values)
    return mixed.astype(queries.dtype).reshape(queries.shape)


def cudnn_attention(
    queries: jax.Array, spans: Sequence[Span], *, mesh: jax.sharding.Mesh
) -> jax.Array:
    """Fused attention from cuDNN."""

    def attend(
        queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array
    ) -> jax.Array:
        queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
        return jax.nn.dot_product_attention(
            queries, keys, values, mask=mask[:, None], implementation="cudnn"
        ).swapaxes(1, 2)

    arrays = _joined(queries, spans, multiple=8)  # cuDNN's backward pass refuses a mask of odd size
    return _on_each_device(attend, mesh, *arrays)[:, :, : queries.shape[2]]


def cudnn_cache_attention(
    queries: jax.Array, cache: KeyValues, lengths: jax.Array, *, mesh: jax.sharding.Mesh
) -> jax.Array:
    """cuDNN reads each sequence only up to its length."""

    def attend(
        queries: jax.Array, keys: jax.Array, values: jax.Array, ends: jax.Array
    ) -> jax.Array:
        # The queries that share a head's keys go in as positions, so the keys are read once.
        return jax.nn.dot_product_attention(
            *(x[:, :, None] for x in (queries, keys, values)),
            key_value_seq_lengths=ends,
            implementation="cudnn",
        )

    return _on_each_device(partial(_by_head, attend), mesh, queries, *cache, lengths)


def paged_attention(
    queries: jax.Array, cache: KeyValues, lengths: jax.Array, *, mesh: jax.sharding.Mesh
) -> jax.Array:
    """The TPU's kernel, which fetches only the tiles of the cache that are in use."""
    from jax.experimental.pallas.ops.tpu import paged_attention as paged

    head_size, pages = queries.shape[-1], cache.width // TILE
    if head_size % TILE or cache.width % TILE:
        return plain_cache_attention(queries, cache, lengths)
    has_two_cores = mesh.devices.flat[0].device_kind in ("TPU v4", "TPU v5", "TPU v5p")

    def attend(
        queries: jax.Array, keys: jax.Array, values: jax.Array, ends: jax.Array
    ) -> jax.Array:
        return paged.paged_attention(
            queries * head_size**-0.5,
            *(x.reshape(1, -1, TILE, head_size) for x in (keys, values)),
            lengths=ends,
            page_indices=jnp.arange(len(ends) * pages).reshape(-1, pages),
            pages_per_compute_block=next(n for n in (4, 3, 2, 1) if pages % n == 0),
            megacore_mode="batch" if has_two_cores and len(ends) % 2 == 0 else None,
        )

    return _on_each_device(partial(_by_head, attend), mesh, queries, *cache, lengths)


def splash_attention(
    queries: jax.Array, spans: Sequence[Span], *, mesh: jax.sharding.Mesh
) -> jax.Array:
    """The TPU's kernel, used if the queries fill a tile."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    length, head_size = queries.shape[2:]
    if length < TILE:
        return plain_attention(queries, spans)
    arrays = _joined(queries * head_size**-0.5, spans, multiple=TILE)
    q, kv = (next(n for n in (512, 256, TILE) if size % n == 0) for size in arrays[-1].shape[1:])
    blocks = splash.BlockSizes(q, kv, kv, q, kv, kv, q, kv)  # forwards, for keys, for queries

    def of_row(row: tuple[jax.Array, ...]) -> jax.Array:
        *inputs, visible = row
        kernel = splash.make_splash_mha_single_device(visible[None], block_sizes=blocks)
        # Only a profiler's label, which JAX 0.10 turns into a tracer and then branches on.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
        return jnp.asarray(kernel(*inputs))

    return _on_each_device(lambda *own: jax.lax.map(of_row, own), mesh, *arrays)[:, :, :length]


def _on_each_device(
    attend: Callable[..., jax.Array], mesh: jax.sharding.Mesh, *arrays: jax.Array
) -> jax.Array:
    """XLA cannot divide a kernel, so each device is handed its own rows and heads.

    `arrays` are the queries, the keys, the values, and then a mask or lengths by row.
    """
    split = sharding(mesh, arrays[1].shape, ["rows", "heads"]).spec
    specs = (split, split, split, jax.P(split[0]))
    return jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)(
        *arrays
    )


def _by_head(attend: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Makes each key-value head of each row a sequence of its own, [R·K, …], with no copy."""
    *vectors, lengths = arrays
    rows, heads, _, head_size = vectors[1].shape
    flat = (x.reshape(rows * heads, -1, head_size) for x in vectors)
    return attend(*flat, jnp.repeat(lengths, heads)).reshape(vectors[0].shape)


def _joined(queries: jax.Array, spans: Sequence[Span], multiple: int) -> tuple[jax.Array, ...]:
    """Queries [R, H, T, D], keys and values [R, K, S, D] and a mask [R, T, S], padded in T, S."""
    rows, _, length, _ = queries.shape

    def padded(x: jax.Array, axis: int, fill: int = 0) -> jax.Array:
        widths = [(0, -size % multiple * (i == axis)) for i, size in enumerate(x.shape)]
        return jnp.pad(x, widths, constant_values=fill)

    keys = jnp.concatenate([span.stored.keys for span in spans], axis=2)
    values = jnp.concatenate([span.stored.values for span in spans], axis=2)
    masks = [jnp.broadcast_to(x.visible, (rows, length, x.visible.shape[-1])) for x in spans]
    # A padding query sees everything: a softmax over nothing would put NaN in the gradient.
    visible = padded(padded(jnp.concatenate(masks, axis=2), axis=2), axis=1, fill=1)
    return padded(queries, 2), padded(keys, 2), padded(values, 2), visible
