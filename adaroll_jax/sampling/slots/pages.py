"""The device's store of prompts' caches: P pages of R rows. A prefill computes R.

Row r of page p is stored at r·P + p, so that it stays on the device that computed it. With pages
end to end, every device would gather them all.
"""

from functools import partial

import jax

from adaroll_jax.model.kv_cache import KVCache
from adaroll_jax.model.network import Network
from adaroll_jax.model.sharding import KEY_VALUE_AXES, constrain


def no_pages(network: Network, rows: int, width: int) -> KVCache:
    empty = KVCache.empty(network.shape, network.dtype, rows, width)
    return constrain(network.mesh, empty, KEY_VALUE_AXES)


def write_page(network: Network, pages: KVCache, new: KVCache, page: jax.Array) -> KVCache:
    """Row r of `new` goes to `page[r]`. It may be narrower than the store, whose rest is stale."""

    @partial(jax.vmap, in_axes=(1, 1, 0), out_axes=1)  # so that each device writes only its own
    def write_row(stored: jax.Array, new: jax.Array, page: jax.Array) -> jax.Array:
        return stored.at[:, page, :, : new.shape[-2]].set(new, unique_indices=True)

    def write(stored: jax.Array, new: jax.Array) -> jax.Array:
        by_page = stored.reshape(*new.shape[:2], -1, *stored.shape[2:])
        return write_row(by_page, new, page).reshape(stored.shape)

    return constrain(network.mesh, jax.tree.map(write, pages, new), KEY_VALUE_AXES)
