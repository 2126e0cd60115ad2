"""The transformer a token at a time.

Under a scan, every token would copy each layer's weights and cache out of their stacks. So the
layers are unrolled here, over weights that are taken apart once for each batch. They are laid out
on the decoding mesh, where each replica holds them whole and decodes its own slots.
"""

from functools import partial
from typing import NamedTuple

import jax

from adaroll_jax.model import lora
from adaroll_jax.model.attention import KeyValues, attend_cache
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.rope import Rotation
from adaroll_jax.model.sharding import constrain, weight_shardings


class DecodingWeights(NamedTuple):
    """The weights as decoding uses them, with each layer's held separately and not stacked."""

    ends: Params  # every weight outside the layers
    layers: list[Params]

    def with_adapters(self, adapters: "DecodingWeights") -> "DecodingWeights":
        return self._replace(layers=list(map(lora.join, adapters.layers, self.layers)))


def decoding_weights(network: Network, params: Params) -> DecodingWeights:
    """Converts the large weights once to the precision and layout that decoding multiplies in."""

    def prepare(path: tuple[jax.tree_util.DictKey, ...], x: jax.Array) -> jax.Array:
        if path[-1].key not in ("kernel", "embedding"):
            return x
        return (x.T if path[-1].key == "kernel" and network.on_cpu else x).astype(network.dtype)

    layers = [
        jax.tree.map(lambda x, number=number: x[number], params["layers"])
        for number in range(network.shape.layers)
    ]
    ends = {name: x for name, x in params.items() if name != "layers"}
    weights = jax.tree.map_with_path(prepare, DecodingWeights(ends, layers))
    layout = weight_shardings(network.decoding_mesh, weights, transposed=network.on_cpu)
    return jax.lax.with_sharding_constraint(weights, layout)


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
            attend_cache, cache=stored, at=at, kernel=network.cache_kernel, window=window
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
