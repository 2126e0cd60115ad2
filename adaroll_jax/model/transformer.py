"""The transformer. Its layers are stacked on a leading axis and run by a scan.

A scan's backward pass would build a whole new gradient for every micro-batch, to be added and
thrown away. Instead an *accumulator*, shaped like the stacked weights, is threaded through the
scan, and each layer's gradient is added to the accumulator's cotangent. Give `jax.vjp` the sum so
far as the cotangent of the accumulator that comes out, and the one that went in gets the new sum.
The accumulator's own values are never read.
"""

import itertools
import math
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from adaroll_jax.model.attention import NO_WINDOW, CausalKernel, Context, attend_rows
from adaroll_jax.model.blocked_attention import KEPT
from adaroll_jax.model.delta_net import Recurring
from adaroll_jax.model.kv_cache import KVCache, LayerCache
from adaroll_jax.model.layer import Attending, Layer, probed
from adaroll_jax.model.lora import LARGE_NAMES, Params, is_unstacked, join, layer_of, split
from adaroll_jax.model.modules import Maker
from adaroll_jax.model.products import entry_at, product, times_transposed
from adaroll_jax.model.rope import Rope, Rotation


class Pass(NamedTuple):
    """What the layers make of some rows of tokens."""

    hidden: jax.Array  # [R, T, hidden]
    cache: KVCache
    accumulator: Params | None
    routes: jax.Array | None  # [R, T], in a mixture of experts


class Transformer(nnx.Module):
    """The language model, from tokens to logits. Its arithmetic is in `make.dtype`."""

    def __init__(
        self, make: Maker, remat: bool, kernel: CausalKernel, mesh: jax.sharding.Mesh
    ) -> None:
        shape, _, self.dtype, rngs = make
        self.shape, self.remat, self.kernel, self.mesh = shape, remat, kernel, mesh
        self.embed = nnx.Embed(shape.vocab_size, shape.hidden_size, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Layer(make._replace(rngs=nnx.Rngs(key))))(
            jax.random.split(rngs.params(), shape.layers)
        )
        for module, weights in nnx.to_pure_dict(nnx.state(self.layers)).items():
            if len(own := shape.layers_with(module)) < shape.layers:
                taken = jax.tree.map(itemgetter(np.array(own)), weights)
                nnx.update(getattr(self.layers, module), taken)
        self.final_norm = make.norm(shape.hidden_size)
        self.unembed = (
            None
            if shape.tied_embeddings
            else nnx.Embed(shape.vocab_size, shape.hidden_size, rngs=rngs)
        )

    def __call__(
        self,
        tokens: jax.Array,
        prompt: Context | None = None,
        offsets: jax.Array | None = None,
        accumulator: Params | None = None,
        lengths: jax.Array | None = None,
        probe: jax.Array | None = None,
    ) -> Pass:
        """For tokens [R, T] after `prompt`.

        Rows are padded on the right, out of sight of the tokens, and the cache is that of their
        first `lengths` [R]. A row may hold several sequences: `offsets` [R, T] then gives each
        token's index in its own. An `accumulator` takes the layers' gradient, and is handed back.
        A `probe` [R, T, D] of zeros scales the embeddings by 1 + itself, repeated to their width.
        Its gradient has come through every layer, and is a cheap projection of the weights'.
        """
        chex.assert_rank(tokens, 2)
        shape, numbers = self.shape, range(self.shape.layers)
        indices = jnp.arange(tokens.shape[1])[None] if offsets is None else offsets
        positions = indices + prompt.lengths[:, None] if prompt else indices
        rotations = self.rotations(positions)
        ropes = jnp.array([list(rotations).index(shape.rope_of(n)) for n in numbers])
        windows = jnp.array([shape.window_of(n) or NO_WINDOW for n in numbers])
        graph, state = nnx.split(self.layers)
        stacked = nnx.to_pure_dict(state)
        stacked = stacked if accumulator is None else jax.lax.stop_gradient(stacked)

        def past_of(recurrent: bool, number: jax.Array, stored: Any) -> Attending | Recurring:
            if recurrent:
                if prompt:  # a row that starts again has a stale state, as it has stale keys
                    has_past = prompt.lengths[:, None, None, None] > 0
                    stored = jax.tree.map(lambda x: jnp.where(has_past, x[prompt.rows], 0), stored)
                return Recurring(stored, lengths, offsets)
            attention = partial(
                attend_rows,
                offsets=offsets,
                lengths=lengths,
                prompt=prompt and prompt._replace(stored=stored),
                kernel=self.kernel,
                window=windows[number] if shape.window else None,
            )
            rotate = jax.tree.map(partial(jax.lax.select_n, ropes[number]), *rotations.values())
            return Attending(rotate, attention)

        def layer(recurrent: bool, carry: Any, sliced: Any) -> tuple[Any, LayerCache]:
            (x, accumulator, routes), (number, place, stored) = carry, sliced
            weights, places = self._weights_of(stacked, recurrent, number, place)
            if accumulator is not None:
                accumulator, weights = _divert(accumulator, weights, places)
            past = past_of(recurrent, number, stored)
            x, kept, route = nnx.merge(graph, stacked | weights)(x, past, self.mesh)
            return (x, accumulator, probed(routes, route, positions % shape.layers == number)), kept

        nothing = KVCache.empty(shape, self.dtype, len(tokens), 0)
        before = prompt.stored if prompt else (None, nothing.recurrent)
        x = self.embedded(tokens)
        if probe is not None:
            scale = jnp.tile(1 + probe, math.ceil(shape.hidden_size / probe.shape[-1]))
            x = (x * scale[..., : shape.hidden_size]).astype(x.dtype)
        start = (x, accumulator, self.no_routes(tokens))
        (x, accumulator, routes), cache = self._scan(layer, start, before)
        return Pass(self.final_norm(x), cache, accumulator, routes)

    def _scan(self, layer: Any, carry: Any, before: Any) -> tuple[Any, KVCache]:
        """Each run of like layers is a scan, and so are the repeats of their pattern."""
        kinds = list(map(self.shape.is_recurrent, range(count := self.shape.layers)))
        # Even without `remat`, only the weights' products are kept: the rest is cheap to redo.
        policies = jax.checkpoint_policies
        keep = policies.save_only_these_names(KEPT)
        if not self.remat:
            keep = policies.save_from_both_policies(keep, policies.dots_with_no_batch_dims_saveable)

        def pattern(kinds: list[bool], carry: Any, sliced: Any) -> tuple[Any, list[Any]]:
            kept: list[list[LayerCache]] = [[] for _ in sliced]
            for recurrent, run in itertools.groupby(range(len(kinds)), kinds.__getitem__):
                places = [kinds[:number].count(recurrent) for number in run]
                part = jax.tree.map(itemgetter(slice(places[0], places[-1] + 1)), sliced[recurrent])
                step = jax.checkpoint(partial(layer, recurrent), prevent_cse=False, policy=keep)
                carry, own = jax.lax.scan(step, carry, part)
                kept[recurrent].append(own)
            return carry, [jax.tree.map(lambda *xs: jnp.concatenate(xs), *own) for own in kept]

        groups = [np.array(self.shape.layers_of_kind(kind)) for kind in sorted(set(kinds))]
        sliced = [(x, np.arange(len(x)), own) for x, own in zip(groups, before, strict=False)]
        repeats = max(n for n in range(1, count + 1) if kinds[: count // n] * n == kinds)
        if repeats in (1, count):
            carry, kept = pattern(kinds, carry, sliced)
            return carry, KVCache(*kept)
        sliced = jax.tree.map(lambda x: x.reshape(repeats, -1, *x.shape[1:]), sliced)
        carry, kept = jax.lax.scan(partial(pattern, kinds[: count // repeats]), carry, sliced)
        return carry, KVCache(*jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), kept))

    def _weights_of(
        self, stacked: Params, recurrent: bool, number: jax.Array, place: jax.Array
    ) -> tuple[Params, dict[str, jax.Array]]:
        """One layer's, and where each module has them. `place` counts the layers of its kind."""
        shape, alike, apart = self.shape, self.shape.layers_of_kind(recurrent), {}
        places = {
            module: place if shape.layers_with(module) == alike else number
            for module in stacked
            if alike[0] in shape.layers_with(module)
        }
        if is_unstacked(stacked["query"]["kernel"]):
            large, small = split(stacked, LARGE_NAMES)
            branches = [partial(layer_of, large, shape, n) for n in alike]
            stacked, apart = small or {}, jax.lax.switch(place, branches)
        own = {
            module: jax.tree.map(partial(entry_at, index=at), stacked[module])
            for module, at in places.items()
            if module in stacked
        }
        return join(apart, own), places

    def embedded(self, tokens: jax.Array) -> jax.Array:
        x = self.embed.embedding[...][tokens].astype(self.dtype)
        return x * self.shape.hidden_size**0.5 if self.shape.gemma_layers else x

    def no_routes(self, tokens: jax.Array) -> jax.Array | None:
        return jnp.zeros(tokens.shape, jnp.int32) if self.shape.routing else None

    def rotations(self, positions: jax.Array) -> dict[Rope | None, Rotation]:
        """One for each RoPE that some layer has. That of None turns nothing."""
        size = int(self.shape.head_size * self.shape.rotated_share)
        return {
            rope: (rope or Rope()).rotation(positions * bool(rope), size)
            for rope in dict.fromkeys(map(self.shape.rope_of, range(self.shape.layers)))
        }

    def logits(self, hidden: jax.Array, few_rows: bool = False) -> jax.Array:
        """Float32 [..., vocab] from hidden states [..., hidden]."""
        table = (self.embed if self.unembed is None else self.unembed).embedding[...]
        if few_rows:
            return times_transposed(hidden, table.astype(self.dtype))
        return product("...h,vh->...v", hidden, table.astype(self.dtype))


@jax.custom_vjp
def _divert(accumulator: Params, weights: Params, places: Params) -> tuple[Params, Params]:
    """Returns its inputs; the backward pass adds this layer's gradient to the accumulator.

    `weights` are one layer's. `accumulator` has an entry only for the weights that are trained.
    """
    return accumulator, weights


def _backward(places: Params, cotangents: tuple[Params, Params]) -> tuple[Params, None, None]:
    total, gradient = cotangents

    def added(path: tuple[Any, ...], stacked: jax.Array) -> jax.Array:
        module, name = (entry.key for entry in path)
        if module not in places:
            return stacked
        at = {"index": places[module], "axis": 0, "allow_negative_indices": False}
        so_far = jax.lax.dynamic_index_in_dim(stacked, **at)
        return jax.lax.dynamic_update_index_in_dim(stacked, so_far + gradient[module][name], **at)

    return jax.tree.map_with_path(added, total), None, None


_divert.defvjp(lambda accumulator, weights, places: ((accumulator, weights), places), _backward)
