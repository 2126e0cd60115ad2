"""The transformer a token at a time.

Under a scan, every token would copy each layer's weights and cache out of their stacks. So the
layers are unrolled here, over weights that are taken apart once for each batch. They are laid out
on the decoding mesh, where each replica holds them whole and decodes its own slots.
"""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from adaroll_jax.model import lora
from adaroll_jax.model.attention import KeyValues, attend_cache
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.rope import Rotation
from adaroll_jax.model.sharding import constrain, weight_shardings

JOINED = (("query", "key", "value"), ("gate", "up"))  # maps of one input, as one product


class DecodingWeights(NamedTuple):
    """The weights as decoding uses them, with each layer's held separately and not stacked."""

    ends: Params  # every weight outside the layers
    layers: list[Params]

    @classmethod
    def of(cls, params: Params, layers: int) -> Self:
        ends = {name: x for name, x in params.items() if name != "layers"}
        return cls(ends, [lora.layer_of(params["layers"], number) for number in range(layers)])

    def joined(self, others: Self) -> Self:
        layers = list(map(lora.join, others.layers, self.layers))
        return type(self)(self.ends | others.ends, layers)


def decoding_weights(network: Network, params: Params) -> DecodingWeights:
    """Converts the large weights once to the precision and layout that decoding multiplies in."""

    def prepare(path: tuple[jax.tree_util.DictKey, ...], x: jax.Array) -> jax.Array:
        if path[-1].key not in lora.LARGE_NAMES:
            return x
        return (x.T if path[-1].key == "kernel" and network.on_cpu else x).astype(network.dtype)

    ends, layers = DecodingWeights.of(params, network.shape.layers)
    if network.decoding_mesh.shape["tensor"] == 1:  # or else each device holds a part of each
        layers = list(map(_with_kernels_joined, layers))
    weights = jax.tree.map_with_path(prepare, DecodingWeights(ends, layers))
    layout = weight_shardings(network.decoding_mesh, weights, transposed=network.on_cpu)
    return jax.lax.with_sharding_constraint(weights, layout)


def _with_kernels_joined(layer: Params) -> Params:
    layer = {name: dict(weights) for name, weights in layer.items()}
    for first, *others in (x for x in JOINED if "kernel" in layer.get(x[0], ())):
        kernels = [layer[name]["kernel"] for name in (first, *others)]
        layer[first]["kernel"] = jnp.concatenate(kernels, axis=1)
        for name in others:
            layer[name]["kernel"] = jnp.zeros((0, 0))
    return layer


def next_logits(
    network: Network,
    weights: DecodingWeights,
    tokens: jax.Array,
    cache: list[KeyValues],
    at: jax.Array,
) -> tuple[jax.Array, list[KeyValues]]:
    """Logits [R, vocab] after `tokens` [R] at positions `at` [R], and the cache with them in it."""

    @partial(jax.jit, static_argnums=0)  # traced once for all the layers of a kind
    def layer(
        window: int | None,
        own: Params,
        x: jax.Array,
        rotate: Rotation,
        stored: KeyValues,
        at: jax.Array,
    ) -> tuple[jax.Array, KeyValues]:
        attention = partial(
            attend_cache, cache=stored, at=at, kernel=network.kernels.cache, window=window
        )
        model = network.bind(weights.ends | {"layers": own})
        x, stored = model.layers(x, rotate, attention, transposed=network.on_cpu)
        return constrain(network.decoding_mesh, x, ["rows"]), stored

    model = network.bind(weights.ends | {"layers": weights.layers[0]})
    tokens, at = constrain(network.decoding_mesh, (tokens, at), ["rows"])
    x, written = model.embedded(tokens[:, None]), []
    rotations = [model.rotation(at[:, None], sliding) for sliding in (False, True)]
    for number, (own, stored) in enumerate(zip(weights.layers, cache, strict=True)):
        window = network.shape.window_of(number)
        x, stored = layer(window, own, x, rotations[bool(window)], stored, at)
        written.append(stored)
    logits = model.logits(model.final_norm(x)[:, 0], few_rows=network.on_cpu)
    return constrain(network.decoding_mesh, logits, ["rows"]), written
