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
from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.attention import KeyValues
from adaroll_jax.model.delta_net import Recurring
from adaroll_jax.model.kernels import on_each_device
from adaroll_jax.model.kv_cache import LayerCache, put_in_pages
from adaroll_jax.model.layer import Attending, probed
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.paged_attention import PagedKernel, over_a_window
from adaroll_jax.model.rope import Rotation
from adaroll_jax.model.sharding import constrain, weight_shardings
from adaroll_jax.model.transformer import Transformer

JOINED = (  # maps of one input, as one product
    ("query", "key", "value"),
    ("gate", "up"),
    ("delta_input", "delta_gate", "delta_rate", "delta_decay"),
)


class DecodingWeights(NamedTuple):
    """The weights as decoding uses them, with each layer's held separately and not stacked."""

    ends: Params  # every weight outside the layers
    layers: list[Params]

    @classmethod
    def of(cls, params: Params, shape: Architecture) -> Self:
        ends = {name: x for name, x in params.items() if name != "layers"}
        return cls(ends, [lora.layer_of(params["layers"], shape, n) for n in range(shape.layers)])

    def joined(self, others: Self) -> Self:
        layers = list(map(lora.join, others.layers, self.layers))
        return type(self)(self.ends | others.ends, layers)


def decoding_weights(network: Network, params: Params) -> DecodingWeights:
    """Converts the large weights once to the precision and layout that decoding multiplies in."""

    def prepare(path: tuple[jax.tree_util.DictKey, ...], x: jax.Array) -> jax.Array:
        if path[-1].key not in lora.LARGE_NAMES:
            return x
        return (x.T if path[-1].key == "kernel" and network.on_cpu else x).astype(network.dtype)

    ends, layers = DecodingWeights.of(params, network.shape)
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


def attend_pages(
    kernel: PagedKernel,
    mesh: jax.sharding.Mesh,
    pool: KeyValues,
    table: jax.Array,
    at: jax.Array,
    queries: jax.Array,
    own: KeyValues,
) -> tuple[jax.Array, KeyValues]:
    """Writes each row's one token to its pages at `at` [R], and attends up to there."""

    def of_replica(queries: jax.Array, pool: KeyValues, *rows: jax.Array) -> jax.Array:
        return kernel(queries[:, :, 0], KeyValues(*(x[0] for x in pool)), *rows)[:, :, None]

    pool = put_in_pages(pool, own, table, at[:, None])
    return on_each_device(of_replica, mesh, queries, pool, table, at + 1), pool


def next_logits(
    network: Network,
    weights: DecodingWeights,
    tokens: jax.Array,
    cache: list[LayerCache],
    table: jax.Array,
    at: jax.Array,
) -> tuple[jax.Array, list[LayerCache], jax.Array | None]:
    """Logits [R, vocab] after `tokens` [R], the cache with them in it, and their routes [R].

    `table` [R, M] lists each row's pages. A row whose position `at` is −1 is idle, and its cache
    stays as it is.
    """
    shape, mesh = network.shape, network.decoding_mesh

    def bound(own: Params) -> Transformer:  # the modules that are left abstract are never read
        return network.bind(weights.ends | {"layers": network.param_shapes["layers"] | own})

    @partial(jax.jit, static_argnums=0)  # traced once for all the layers of a kind
    def layer(
        window: int | None,
        own: Params,
        x: jax.Array,
        rotate: Rotation,
        stored: LayerCache,
        table: jax.Array,
        at: jax.Array,
    ) -> tuple[jax.Array, LayerCache, jax.Array | None]:
        past: Attending | Recurring
        if isinstance(stored, KeyValues):
            kernel = network.kernels.paged
            if window and window < table.shape[1] * stored.width:
                kernel = partial(over_a_window, window=window)
            past = Attending(rotate, partial(attend_pages, kernel, mesh, stored, table, at))
        else:
            past = Recurring(stored, (at >= 0).astype(jnp.int32))
        x, stored, route = bound(own).layers(x, past, mesh, transposed=network.on_cpu)
        return constrain(mesh, x, ["rows"]), stored, route

    tokens, table, at = constrain(mesh, (tokens[:, None], table, at), ["rows"])
    model, cache = bound({}), list(cache)
    x = model.embedded(tokens)
    routes = model.no_routes(tokens)
    rotations = model.rotations(at[:, None])
    order = shape.layers_of_kind(False) + shape.layers_of_kind(True)  # of the cache
    for number, own in enumerate(weights.layers):
        place, rotate = order.index(number), rotations[shape.rope_of(number)]
        window = shape.window_of(number)
        x, cache[place], route = layer(window, own, x, rotate, cache[place], table, at)
        routes = probed(routes, route, at[:, None] % shape.layers == number)
    logits = model.logits(model.final_norm(x)[:, 0], few_rows=network.on_cpu)
    return constrain(mesh, logits, ["rows"]), cache, jax.tree.map(jnp.ravel, routes)
