"""The engine's jitted programs, which outlive a batch."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from adaroll_jax.model import lora
from adaroll_jax.model.decoder import DecodingWeights, decoding_weights
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import KEY_VALUE_AXES, sharding, weight_shardings
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.paged import decoding, store
from adaroll_jax.sampling.settings import Sampling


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
        self.network, self.settings = network, settings
        self.distribution, self.stop_ids = distribution, stop_ids
        self._bases: dict[tuple[int, ...], DecodingWeights] = {}
        jit = partial(jit, compiler_options=network.compiler_options)
        decode = partial(
            decoding.decode,
            network=network,
            distribution=distribution,
            stop_ids=stop_ids,
            steps=settings.decode_steps,
        )
        into_decode, from_store = _layouts(network)
        self.convert_weights = jit(partial(decoding_weights, network))
        self.empty = jit(partial(store.empty, network), static_argnums=(0, 1, 2))
        self.resize_layer = jit(partial(store.resized_layer, network))
        self.copy = jit(partial(store.copy, network), donate_argnums=0)
        self.read = jit(store.read, **from_store)
        self.prefill = jit(partial(store.prefill, network))
        self.write = jit(partial(store.write, network), donate_argnums=0)
        self.decode = jit(decode, donate_argnums=0, **into_decode)

    def weights(self, params: Params) -> DecodingWeights:
        """A CPU takes long to convert a frozen base, so that is kept while the base itself is."""
        if (network := self.network).decodes_from_base:
            large, small = lora.split(params, lora.LARGE_NAMES)
            return DecodingWeights.of(large, network.shape).joined(self.convert_weights(small))
        if not (network.on_cpu and network.lora):
            return self.convert_weights(params)
        adapters, base = lora.split(params)
        arrays = jax.tree.leaves(base)
        if (key := tuple(map(id, arrays))) not in self._bases:
            self._bases[key] = self.convert_weights(base)
            for array in arrays:
                weakref.finalize(array, self._bases.pop, key, None)
        return self._bases[key].joined(self.convert_weights(adapters))


def _layouts(network: Network) -> tuple[dict[str, Any], ...]:
    """Options for `jit`: the layout of decoding's inputs, and of what is read from the store.

    A program that calls a kernel must name one mesh alone, and JAX may label an output with either.
    """
    if (mesh := network.decoding_mesh) == network.mesh:
        return {}, {}
    layers, everywhere = (
        jax.eval_shape(partial(store.empty, network, 1, 1, 1)),
        sharding(mesh, (), ()),
    )
    weights = jax.eval_shape(partial(decoding_weights, network), network.param_shapes)
    inputs = (
        store.layouts(network, layers),
        weight_shardings(mesh, weights, transposed=network.on_cpu),
        everywhere,
        everywhere,
    )
    rows = jax.ShapeDtypeStruct((mesh.size,), "int32")
    stacked = jax.eval_shape(store.read, layers, rows.update(shape=(mesh.size, 1)), rows)
    read = jax.tree.map(lambda x: sharding(network.mesh, x.shape, KEY_VALUE_AXES), stacked)
    return {"in_shardings": inputs}, {"out_shardings": read}
