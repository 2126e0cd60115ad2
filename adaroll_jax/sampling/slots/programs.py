"""The engine's jitted programs, which outlive a batch, and the sizes that they are run at."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from adaroll_jax.model import lora
from adaroll_jax.model.decoder import DecodingWeights, decoding_weights
from adaroll_jax.model.kernels import TILE
from adaroll_jax.model.kv_cache import KVCache
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import KEY_VALUE_AXES, row_devices, sharding, weight_shardings
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import prefill, prefill_shared, prompts_at_once
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.sampling.slots import extension, pages, pool

PREFILL_TOKENS = 512  # enough for matrix products to run at full speed
PREFILL_PARTS = 8  # at most


class Programs:
    """`jit` is replaced by `adaroll plan`, which compiles them and runs nothing."""

    def __init__(
        self,
        network: Network,
        distribution: TokenDistribution,
        stop_ids: tuple[int, ...],
        settings: Sampling,
        jit: Callable[..., Any] = jax.jit,
    ) -> None:
        jit = partial(jit, compiler_options=network.compiler_options)
        decode = partial(
            pool.decode,
            network=network,
            distribution=distribution,
            stop_ids=stop_ids,
            steps=settings.decode_steps,
        )
        empty = partial(pool.empty_pool, network, settings.max_new_tokens)
        self.settings, self.devices = settings, row_devices(network.mesh)
        self.distribution, self.stop_ids = distribution, stop_ids
        self._replicas = row_devices(network.decoding_mesh)
        self.is_coarse = not network.on_cpu  # few shapes matter more than little padding
        self.reads_live_cache = network.kernels.reads_live_cache
        self.convert_weights = jit(partial(decoding_weights, network))
        self._shares_base = network.has_narrow_base and network.mesh.size == 1 and self.is_coarse
        self._shape = network.shape
        self.can_rewind = not network.shape.delta  # a recurrent state cannot drop its last tokens
        self._keeps_base = network.on_cpu and network.lora is not None
        self._bases: dict[tuple[int, ...], DecodingWeights] = {}
        self.prefill = jit(partial(prefill, network))
        self.prefill_shared = jit(partial(prefill_shared, network))
        self.no_pages = jit(partial(pages.no_pages, network), static_argnums=(0, 1))
        self.write_page = jit(partial(pages.write_page, network), donate_argnums=0)
        self.widen_pages = jit(KVCache.widened, static_argnums=1)
        self.empty = jit(empty, static_argnums=(0, 1))
        self.resize_layer = jit(partial(pool.resized_layer, network), static_argnums=2)
        self.resize_slots = jit(partial(pool.resized_slots, network))
        self.admit = jit(partial(pool.admit, network), donate_argnums=0)
        self.halt = jit(partial(pool.halt, network), donate_argnums=0)
        into_decode, from_slots = _layouts(network, empty)
        self.read_slots = jit(extension.read_slots, **from_slots)
        self.prefill_after = jit(partial(extension.prefill_after, network))
        self.write_slots = jit(partial(extension.write_slots, network), donate_argnums=0)
        self.begin = jit(partial(pool.begin, network), donate_argnums=0)
        self.decode = jit(decode, donate_argnums=0, **into_decode)

    def weights(self, params: Params) -> DecodingWeights:
        """A CPU takes long to convert a frozen base, so that is kept while the base itself is."""
        if self._shares_base:
            large, small = lora.split(params, lora.LARGE_NAMES)
            return DecodingWeights.of(large, self._shape).joined(self.convert_weights(small))
        if not self._keeps_base:
            return self.convert_weights(params)
        adapters, base = lora.split(params)
        arrays = jax.tree.leaves(base)
        if (key := tuple(map(id, arrays))) not in self._bases:
            self._bases[key] = self.convert_weights(base)
            for array in arrays:
                weakref.finalize(array, self._bases.pop, key, None)
        return self._bases[key].joined(self.convert_weights(adapters))

    def sizes(self, slots: int) -> list[int]:
        """Those of a pool that starts with `slots`, as it drains."""
        settings = self.settings
        # Rollouts that end within one call of `decode` leave no tail worth compiling for.
        halvings = settings.halvings if settings.max_new_tokens > settings.decode_steps else 0
        return [-(-slots // 2**n) for n in range(halvings + 1)]

    def rows(self, size: int) -> int:
        """Idle slots fill up the last device. They count for nothing, so any mesh samples alike."""
        return -(-size // self._replicas) * self._replicas

    def positions(self, width: int) -> int:
        """An accelerator reads the cache in whole tiles, and would copy it to pad it."""
        return -(-width // TILE) * TILE if self.is_coarse else width

    def prefill_rows(self, prompts: int, width: int) -> int:
        tokens = max(PREFILL_TOKENS, prompts * width // PREFILL_PARTS)
        return prompts_at_once(prompts, width, tokens, self.devices)


def _layouts(network: Network, empty: Callable[..., pool.Pool]) -> tuple[dict[str, Any], ...]:
    """Options for `jit`: the layout of decoding's inputs, and of what is read from the slots.

    A program that calls cuDNN must name one mesh alone, and JAX may label an output with either.
    """
    if (mesh := network.decoding_mesh) == network.mesh:
        return {}, {}
    slots, everywhere = jax.eval_shape(partial(empty, mesh.size, 1)), sharding(mesh, (), ())
    cache = jax.tree.map(lambda x: sharding(mesh, x.shape, KEY_VALUE_AXES[1:]), slots.cache)
    weights = jax.eval_shape(partial(decoding_weights, network), network.param_shapes)
    inputs = (
        jax.tree.map(lambda _: everywhere, slots)._replace(cache=cache),
        weight_shardings(mesh, weights, transposed=network.on_cpu),
        everywhere,
    )
    stacked = jax.eval_shape(KVCache.of_layers, slots.cache)
    read = jax.tree.map(lambda x: sharding(network.mesh, x.shape, KEY_VALUE_AXES), stacked)
    return {"in_shardings": inputs}, {"out_shardings": read}
