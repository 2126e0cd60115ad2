"""One block of the transformer, in the forms of Llama, Qwen and Gemma."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.attention import KeyValues
from adaroll_jax.model.lora import ADAPTER_NAMES, Lora
from adaroll_jax.model.products import matmul, times, times_transposed
from adaroll_jax.model.rope import Rotation

# (queries, the new keys and values) → what was attended to, and the keys and values to keep
Attention = Callable[[jax.Array, KeyValues], tuple[jax.Array, KeyValues]]


class Linear(nnx.Module):
    """A linear layer. LoRA adapters are kept unmerged, so a frozen kernel needs no gradient."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool = False, *, lora: Lora | None, rngs: nnx.Rngs
    ) -> None:
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.lora, self.outputs = lora, outputs
        if lora:
            adapters = lora.initial(rngs.params(), (inputs, outputs))
            self.lora_a, self.lora_b = (nnx.Param(adapters[name]) for name in ADAPTER_NAMES)

    def __call__(self, x: jax.Array, transposed: bool) -> jax.Array:
        """In x's precision. `transposed` says that the kernel is held as [out, in]."""
        return self.finished(x, self.product(x, transposed))

    def product(self, x: jax.Array, transposed: bool) -> jax.Array:
        kernel = self.kernel[...].astype(x.dtype)
        return (times_transposed if transposed else times)(x, kernel).astype(x.dtype)

    def finished(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """`y`, the product of x and the kernel, with the bias and the adapter added."""
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        if self.lora:
            a, b = (adapter[...].astype(x.dtype) for adapter in (self.lora_a, self.lora_b))
            y += self.lora.scale * matmul(matmul(x, a), b)
        return y


def together(maps: Sequence[Linear], x: jax.Array, transposed: bool) -> list[jax.Array]:
    """Each map of x. In decoding, the first may hold all their kernels, and the others none."""
    if maps[-1].kernel[...].size:
        return [linear(x, transposed) for linear in maps]
    ends = list(itertools.accumulate(linear.outputs for linear in maps))
    products = jnp.split(maps[0].product(x, transposed), ends[:-1], axis=-1)
    return [linear.finished(x, y) for linear, y in zip(maps, products, strict=True)]


class GemmaNorm(nnx.Module):
    """An RMS norm that multiplies by 1 + `scale`, in float32."""

    def __init__(self, size: int, epsilon: float) -> None:
        self.scale, self.epsilon = nnx.Param(jnp.zeros(size)), epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return (normed * (1 + self.scale[...])).astype(x.dtype)


def make_norm(
    size: int, shape: Architecture, dtype: DTypeLike, rngs: nnx.Rngs
) -> GemmaNorm | nnx.RMSNorm:
    if shape.gemma_layers:
        return GemmaNorm(size, shape.norm_epsilon)
    return nnx.RMSNorm(size, epsilon=shape.norm_epsilon, dtype=dtype, rngs=rngs)


class Layer(nnx.Module):
    """Attention and then a gated MLP, each after an RMS norm. Gemma has one after each as well."""

    def __init__(
        self, shape: Architecture, lora: Lora | None, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        def linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Linear:
            own = lora if lora and name in lora.targets else None
            return Linear(inputs, outputs, bias, lora=own, rngs=rngs)

        norm = partial(make_norm, shape=shape, dtype=dtype, rngs=rngs)
        self.shape = shape
        self.attention_norm = norm(shape.hidden_size)
        self.query = linear(
            "query", shape.hidden_size, shape.heads * shape.head_size, shape.qkv_bias
        )
        self.key = linear(
            "key", shape.hidden_size, shape.kv_heads * shape.head_size, shape.qkv_bias
        )
        self.value = linear(
            "value", shape.hidden_size, shape.kv_heads * shape.head_size, shape.qkv_bias
        )
        if shape.qk_norm:
            self.query_norm, self.key_norm = norm(shape.head_size), norm(shape.head_size)
        self.output = linear("output", shape.heads * shape.head_size, shape.hidden_size)
        self.mlp_norm = norm(shape.hidden_size)
        self.gate = linear("gate", shape.hidden_size, shape.mlp_size)
        self.up = linear("up", shape.hidden_size, shape.mlp_size)
        self.down = linear("down", shape.mlp_size, shape.hidden_size)
        if shape.gemma_layers:
            self.attended_norm = norm(shape.hidden_size)
            self.mlp_output_norm = norm(shape.hidden_size)

    def __call__(
        self, x: jax.Array, rotate: Rotation, attention: Attention, transposed: bool = False
    ) -> tuple[jax.Array, KeyValues]:
        normed, tokens, is_gemma = self.attention_norm(x), x.shape[:2], self.shape.gemma_layers
        queries, keys, values = (
            y.reshape(*tokens, -1, self.shape.head_size).swapaxes(1, 2)
            for y in together((self.query, self.key, self.value), normed, transposed)
        )
        if self.shape.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries = rotate(queries) * self.shape.query_scale
        attended, kept = attention(queries, KeyValues(rotate(keys), values))
        update = self.output(attended.swapaxes(1, 2).reshape(*tokens, -1), transposed)
        x = x + (self.attended_norm(update) if is_gemma else update)

        normed, activation = self.mlp_norm(x), jax.nn.gelu if is_gemma else jax.nn.silu
        gate, up = together((self.gate, self.up), normed, transposed)
        update = self.down(activation(gate) * up, transposed)
        return x + (self.mlp_output_norm(update) if is_gemma else update), kept
