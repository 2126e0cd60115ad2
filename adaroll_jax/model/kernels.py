"""Chooses each device's attention kernels, and calls the fused ones."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adaroll_jax.base.errors import InputError
from adaroll_jax.model.attention import NO_WINDOW, CausalKernel, KeyValues, Reach
from adaroll_jax.model.blocked_attention import blocked_attention
from adaroll_jax.model.paged_attention import PagedKernel, over_live_pages, over_the_pool
from adaroll_jax.model.sharding import sharding

TILE = 128
CPU_BLOCK, ACCELERATOR_BLOCK = 128, 512  # tokens
# When it must be deterministic, cuDNN's backward pass keeps 2 bytes for each score.
MOST_WORKSPACE = 2**31
BLOCKS, CUDNN = "a loop over blocks", "cuDNN"


class Kernels(NamedTuple):
    """How one device computes attention: for long rows, and for a token over the pages."""

    causal: CausalKernel
    paged: PagedKernel
    names: tuple[str, str]  # of the two, for `adaroll plan`

    @property
    def reads_live_pages(self) -> bool:
        """If so, rows may share a page, and an empty one costs no time."""
        return self.paged is not over_the_pool


def choose_kernels(name: str, dtype: jnp.dtype, head_size: int, device: jax.Device) -> Kernels:
    """Those that `Model.attention` selects."""
    obstacle = _why_not_cudnn(device, dtype, head_size)
    if name == "cudnn" and obstacle:
        raise InputError(f"Model.attention = 'cudnn' needs {obstacle}: use 'plain'")
    if device.platform == "cpu":
        blocked = partial(blocked_attention, size=CPU_BLOCK)
        return Kernels(blocked, over_live_pages, (BLOCKS, "a loop over the live pages"))
    plain = Kernels(_in_blocks, over_the_pool, (BLOCKS, "products over the whole pool"))
    if name == "plain" or dtype != jnp.bfloat16:
        return plain
    if device.platform != "tpu":
        fused = partial(_unless_windowed, cudnn_attention)
        return plain if obstacle else Kernels(fused, over_the_pool, (CUDNN, plain.names[1]))
    splash = partial(_unless_windowed, splash_attention)
    if head_size % TILE:
        return Kernels(splash, over_the_pool, ("the TPU's splash kernel", plain.names[1]))
    paged = partial(tpu_paged_attention, device_kind=device.device_kind)
    return Kernels(splash, paged, ("the TPU's splash kernel", "the TPU's paged kernel"))


def on_each_device(
    kernel: Callable[..., jax.Array],
    mesh: jax.sharding.Mesh,
    queries: jax.Array,
    stored: KeyValues,
    *by_row: Any,
) -> jax.Array:
    """XLA cannot divide a kernel or a loop, so each device is handed its own rows and heads."""
    split = sharding(mesh, stored.keys.shape, ["rows", "heads"]).spec
    specs = (split, split, *[jax.P(split[0])] * len(by_row))
    divided = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    return divided(queries, stored, *by_row)


def _why_not_cudnn(device: jax.Device, dtype: jnp.dtype, head_size: int) -> str:
    if device.platform != "gpu" or dtype != jnp.bfloat16:
        return f"a GPU and bfloat16, not a {device.platform.upper()} and {dtype.name}"
    # An AMD card gives a name here, such as "gfx942".
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    largest = 0 if not major.isdigit() or int(major) < 8 else 256 if major in ("9", "10") else 128
    if head_size > largest or head_size % 8:
        return (
            "Ampere or later, and heads of a multiple of 8, up to 128, or 256 at capability 9 or 10"
        )
    return ""


_in_blocks = partial(blocked_attention, size=ACCELERATOR_BLOCK)


def _unless_windowed(
    fused: CausalKernel, queries: jax.Array, own: KeyValues, reach: Reach
) -> jax.Array:
    """The layers share one scan, so a window is a value there, which no fused kernel takes."""
    if reach.windows is None:
        return fused(queries, own, reach)
    return jax.lax.cond(reach.windows[0] < NO_WINDOW, _in_blocks, fused, queries, own, reach)


def cudnn_attention(
    queries: jax.Array, own: KeyValues, reach: Reach, *, calls: int | None = None
) -> jax.Array:
    """cuDNN skips what lies past a row's end. Several `calls` share the heads, to save memory."""
    (rows, heads, width, _), kv_heads = queries.shape, own.keys.shape[1]
    ends = jnp.maximum(reach.ends, 1)
    arrays = _padded((queries, *own), TILE)
    is_real = (jnp.arange(arrays[0].shape[2]) < ends[:, None])[:, :, None, None]

    def attend(arrays: tuple[jax.Array, ...]) -> jax.Array:
        # Past the end, cuDNN writes neither a result nor a gradient.
        queries, keys, values = (jnp.where(is_real, x.swapaxes(1, 2), 0) for x in arrays)
        lengths: dict[str, Any] = {"query_seq_lengths": ends, "key_value_seq_lengths": ends}
        attended = jax.nn.dot_product_attention(
            queries, keys, values, is_causal=True, implementation="cudnn", **lengths
        )
        return jnp.where(is_real, attended, 0).swapaxes(1, 2)

    if (calls := calls or cudnn_calls(rows, heads, kv_heads, width)[0]) == 1:
        return attend(arrays)[:, :, :width]
    parts = tuple(x.reshape(rows, calls, -1, *x.shape[2:]).swapaxes(0, 1) for x in arrays)
    return jax.lax.map(attend, parts).swapaxes(0, 1).reshape(arrays[0].shape)[:, :, :width]


def cudnn_calls(rows: int, heads: int, kv_heads: int, width: int) -> tuple[int, int]:
    """How many calls divide the heads, and the bytes of each one's deterministic workspace."""
    whole = 2 * rows * heads * (math.ceil(width / TILE) * TILE) ** 2
    divisors = (n for n in range(1, kv_heads) if kv_heads % n == 0)
    calls = next((n for n in divisors if whole <= n * MOST_WORKSPACE), kv_heads)
    return calls, whole // calls


def splash_attention(queries: jax.Array, own: KeyValues, reach: Reach) -> jax.Array:
    """The TPU's kernel. It computes a row's padding too, which no real query sees."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, width, head_size = queries.shape
    size = next((n for n in (512, 256) if 8 * n <= width), TILE)
    arrays = _padded((queries * head_size**-0.5, *own), size)
    mask = splash.MultiHeadMask([splash.CausalMask((arrays[0].shape[2],) * 2)] * heads)
    sizes: list[Any] = [size] * 8  # forwards, for keys, and for queries
    blocks = splash.BlockSizes(*sizes)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks)
    return jnp.asarray(jax.vmap(kernel)(*arrays))[:, :, :width]


def tpu_paged_attention(
    queries: jax.Array, pool: KeyValues, table: jax.Array, ends: jax.Array, *, device_kind: str
) -> jax.Array:
    """It fetches only the pages that are in use."""
    from jax.experimental.pallas.ops.tpu import paged_attention as paged

    has_two_cores = device_kind in ("TPU v4", "TPU v5", "TPU v5p")
    return paged.paged_attention(
        queries * queries.shape[-1] ** -0.5,
        *pool,
        lengths=jnp.maximum(ends, 1),
        page_indices=jnp.pad(table, [(0, 0), (0, -table.shape[1] % 4)]),
        pages_per_compute_block=4,
        megacore_mode="kv_head" if has_two_cores and len(pool.keys) % 2 == 0 else None,
    )


def _padded(arrays: tuple[jax.Array, ...], multiple: int) -> tuple[jax.Array, ...]:
    return tuple(jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % multiple), (0, 0)]) for x in arrays)
