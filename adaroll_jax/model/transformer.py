"""The Llama and Qwen transformer. Its layers are stacked on a leading axis and run by a scan."""

from collections.abc import Sequence
from functools import partial

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.attention import PRECISION, Context, KeyValues, attend
from adaroll_jax.model.lora import AdaptedLinear, Lora


def _norm(size: int, shape: Architecture, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(size, epsilon=shape.norm_epsilon, dtype=dtype, rngs=rngs)


class Layer(nnx.Module):
    def __init__(
        self, shape: Architecture, lora: Lora | None, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        def linear(inputs: int, outputs: int, bias: bool = False) -> nnx.Linear:
            make = partial(AdaptedLinear, lora=lora) if lora else nnx.Linear
            return make(inputs, outputs, use_bias=bias, dtype=dtype, precision=PRECISION, rngs=rngs)

        self.shape = shape
        self.attention_norm = _norm(shape.hidden_size, shape, dtype, rngs)
        self.query = linear(shape.hidden_size, shape.heads * shape.head_size, shape.qkv_bias)
        self.key = linear(shape.hidden_size, shape.kv_heads * shape.head_size, shape.qkv_bias)
        self.value = linear(shape.hidden_size, shape.kv_heads * shape.head_size, shape.qkv_bias)
        if shape.qk_norm:
            self.query_norm = _norm(shape.head_size, shape, dtype, rngs)
            self.key_norm = _norm(shape.head_size, shape, dtype, rngs)
        self.output = linear(shape.heads * shape.head_size, shape.hidden_size)
        self.mlp_norm = _norm(shape.hidden_size, shape, dtype, rngs)
        self.gate = linear(shape.hidden_size, shape.mlp_size)
        self.up = linear(shape.hidden_size, shape.mlp_size)
        self.down = linear(shape.mlp_size, shape.hidden_size)

    def __call__(
        self, x: jax.Array, positions: jax.Array, contexts: Sequence[Context]
    ) -> tuple[jax.Array, KeyValues]:
        normed = self.attention_norm(x)
        queries, keys, values = (
            project(normed).reshape(*positions.shape, -1, self.shape.head_size).swapaxes(1, 2)
            for project in (self.query, self.key, self.value)
        )
        if self.shape.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        own = KeyValues(self.shape.rope.rotate(keys, positions).swapaxes(2, 3), values)
        attended = attend(self.shape.rope.rotate(queries, positions), own, contexts)
        x = x + self.output(attended.swapaxes(1, 2).reshape(*positions.shape, -1))
        normed = self.mlp_norm(x)
        return x + self.down(jax.nn.silu(self.gate(normed)) * self.up(normed)), own


class Transformer(nnx.Module):
    """Float32 weights, arithmetic in `dtype`."""

    def __init__(
        self, shape: Architecture, lora: Lora | None, dtype: DTypeLike, remat: bool, rngs: nnx.Rngs
    ) -> None:
        self.dtype, self.remat = dtype, remat
        self.embed = nnx.Embed(shape.vocab_size, shape.hidden_size, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Layer(shape, lora, dtype, nnx.Rngs(key)))(
            jax.random.split(rngs.params(), shape.layers)
        )
        self.final_norm = _norm(shape.hidden_size, shape, dtype, rngs)
        self.unembed = (
            None
            if shape.tied_embeddings
            else nnx.Embed(shape.vocab_size, shape.hidden_size, rngs=rngs)
        )

    def __call__(
        self, tokens: jax.Array, contexts: Sequence[Context] = ()
    ) -> tuple[jax.Array, KeyValues]:
        """Hidden states [R, T, hidden] and keys and values, for tokens [R, T] after `contexts`.

        Rows are padded on the right, where causal attention keeps the padding out of sight.
        """
        chex.assert_rank(tokens, 2)
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        positions += sum(context.lengths[:, None] for context in contexts)
        graph, weights = nnx.split(self.layers)

        def layer(
            x: jax.Array, sliced: tuple[nnx.State, list[KeyValues]]
        ) -> tuple[jax.Array, KeyValues]:
            weights, stored = sliced
            own_contexts = [c._replace(stored=s) for c, s in zip(contexts, stored, strict=True)]
            return nnx.merge(graph, weights)(x, positions, own_contexts)

        x, key_values = jax.lax.scan(
            jax.checkpoint(layer, prevent_cse=False) if self.remat else layer,
            self.embed.embedding[...][tokens].astype(self.dtype),
            (weights, [context.stored for context in contexts]),
        )
        return self.final_norm(x), key_values

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Float32 [..., vocab] from hidden states [..., hidden]."""
        table = (self.embed if self.unembed is None else self.unembed).embedding[...]
        return jnp.einsum(
            "...h,vh->...v",
            hidden,
            table.astype(self.dtype),
            precision=PRECISION,
            preferred_element_type=jnp.float32,
        )
