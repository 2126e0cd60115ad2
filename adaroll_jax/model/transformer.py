"""The transformer. Its layers are stacked on a leading axis and run by a scan.

A scan's backward pass would build a whole new gradient for every micro-batch, to be added and
thrown away. Instead an *accumulator*, shaped like the stacked weights, is threaded through the
scan, and each layer's gradient is added to the accumulator's cotangent. Give `jax.vjp` the sum so
far as the cotangent of the accumulator that comes out, and the one that went in gets the new sum.
The accumulator's own values are never read.
"""

from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.attention import Context, Kernel, KeyValues, attend_rows
from adaroll_jax.model.layer import Layer, make_norm
from adaroll_jax.model.lora import Lora, Params, is_unstacked, join, layer_of, split
from adaroll_jax.model.products import product, times_transposed
from adaroll_jax.model.rope import Rotation

NO_WINDOW = 2**30


class Transformer(nnx.Module):
    """The language model, from tokens to logits. Its arithmetic is in `dtype`."""

    def __init__(
        self,
        shape: Architecture,
        lora: Lora | None,
        dtype: DTypeLike,
        remat: bool,
        kernel: Kernel,
        rngs: nnx.Rngs,
    ) -> None:
        self.shape, self.dtype, self.remat, self.kernel = shape, dtype, remat, kernel
        self.embed = nnx.Embed(shape.vocab_size, shape.hidden_size, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Layer(shape, lora, dtype, nnx.Rngs(key)))(
            jax.random.split(rngs.params(), shape.layers)
        )
        self.final_norm = make_norm(shape.hidden_size, shape, dtype, rngs)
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
    ) -> tuple[jax.Array, KeyValues, Params | None]:
        """Hidden states [R, T, hidden] and keys and values, for tokens [R, T] after `prompt`.

        Rows are padded on the right, where causal attention keeps the padding out of sight. A row
        may hold several sequences: `offsets` [R, T] then gives each token's index in its own.
        An `accumulator` takes the layers' gradient, and is handed back.
        """
        chex.assert_rank(tokens, 2)
        if offsets is None:
            offsets = jnp.arange(tokens.shape[1])[None]
        positions = offsets + prompt.lengths[:, None] if prompt else offsets
        rotations = [self.rotation(positions, sliding) for sliding in (False, True)]
        windows = np.array([self.shape.window_of(n) or NO_WINDOW for n in range(self.shape.layers)])
        graph, state = nnx.split(self.layers)
        stacked, apart = nnx.to_pure_dict(state), []
        if is_unstacked(stacked["query"]["kernel"]):
            kernels, others = split(stacked, ["kernel"])
            stacked, apart = others or {}, [layer_of(kernels, n) for n in range(self.shape.layers)]

        def layer(carry: Any, sliced: Any) -> tuple[Any, KeyValues]:
            (x, accumulator), (number, weights, stored, window) = carry, sliced
            if apart:
                weights = join(jax.lax.switch(number, [lambda x=x: x for x in apart]), weights)
            if accumulator is not None:
                accumulator, weights = _divert(accumulator, weights, number)
            before = prompt._replace(stored=stored) if prompt else None
            attention = partial(
                attend_rows, offsets=offsets, prompt=before, kernel=self.kernel, window=window
            )
            rotate = rotations[0]
            if window is not None:
                rotate = jax.tree.map(partial(jnp.where, window == NO_WINDOW), *rotations)
            x, own = nnx.merge(graph, weights)(x, rotate, attention)
            return (x, accumulator), own

        # Even without `remat`, only the weights' products are kept: the rest is cheap to redo.
        keep = None if self.remat else jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        (x, accumulator), key_values = jax.lax.scan(
            jax.checkpoint(layer, prevent_cse=False, policy=keep),
            (self.embedded(tokens), accumulator),
            (
                jnp.arange(self.shape.layers),
                stacked if accumulator is None else jax.lax.stop_gradient(stacked),
                prompt.stored if prompt else None,
                windows if self.shape.window else None,
            ),
        )
        return self.final_norm(x), key_values, accumulator

    def embedded(self, tokens: jax.Array) -> jax.Array:
        x = self.embed.embedding[...][tokens].astype(self.dtype)
        return x * self.shape.hidden_size**0.5 if self.shape.gemma_layers else x

    def rotation(self, positions: jax.Array, sliding: bool) -> Rotation:
        """That of the layers with a sliding window, or of the others."""
        rope = self.shape.window.rope if sliding and self.shape.window else self.shape.rope
        return rope.rotation(positions, self.shape.head_size)

    def logits(self, hidden: jax.Array, few_rows: bool = False) -> jax.Array:
        """Float32 [..., vocab] from hidden states [..., hidden]."""
        table = (self.embed if self.unembed is None else self.unembed).embedding[...]
        if few_rows:
            return times_transposed(hidden, table.astype(self.dtype))
        return product("...h,vh->...v", hidden, table.astype(self.dtype))


@jax.custom_vjp
def _divert(accumulator: Params, weights: Params, layer: jax.Array) -> tuple[Params, Params]:
    """Returns its inputs; the backward pass adds this layer's gradient to the accumulator.

    `weights` are one layer's. `accumulator` has an entry only for the weights that are trained.
    """
    return accumulator, weights


def _backward(layer: jax.Array, cotangents: tuple[Params, Params]) -> tuple[Params, None, None]:
    total, gradient = cotangents

    def added(path: tuple[Any, ...], stacked: jax.Array) -> jax.Array:
        module, name = (entry.key for entry in path)
        at = {"index": layer, "axis": 0, "allow_negative_indices": False}
        so_far = jax.lax.dynamic_index_in_dim(stacked, **at)
        return jax.lax.dynamic_update_index_in_dim(stacked, so_far + gradient[module][name], **at)

    return jax.tree.map_with_path(added, total), None, None


_divert.defvjp(lambda accumulator, weights, layer: ((accumulator, weights), layer), _backward)
