"""The modules that hold a layer's weights."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.lora import Lora
from adaroll_jax.model.products import matmul, times, times_transposed


class Linear(nnx.Module):
    """A linear layer. LoRA adapters are kept unmerged, so a frozen kernel needs no gradient."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool = False, *, lora: Lora | None, rngs: nnx.Rngs
    ) -> None:
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.lora, self.outputs = lora, outputs
        if lora:  # B is 0, so the model starts as its base. A is drawn as PEFT draws it.
            limit = inputs**-0.5
            a = jax.random.uniform(rngs.params(), (inputs, lora.rank), minval=-limit, maxval=limit)
            self.lora_a, self.lora_b = nnx.Param(a), nnx.Param(jnp.zeros((lora.rank, outputs)))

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


class CentredNorm(nnx.Module):
    """An RMS norm that multiplies by 1 + `scale`, in float32."""

    def __init__(self, size: int, epsilon: float) -> None:
        self.scale, self.epsilon = nnx.Param(jnp.zeros(size)), epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return (normed * (1 + self.scale[...])).astype(x.dtype)


class Maker(NamedTuple):
    """Makes the modules of one model."""

    shape: Architecture
    lora: Lora | None
    dtype: DTypeLike
    rngs: nnx.Rngs

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = False) -> Linear:
        lora = self.lora if self.lora and name in self.lora.targets else None
        return Linear(inputs, outputs, bias, lora=lora, rngs=self.rngs)

    def norm(self, size: int) -> CentredNorm | nnx.RMSNorm:
        if self.shape.centred_norms:
            return CentredNorm(size, self.shape.norm_epsilon)
        return self.plain_norm(size)

    def plain_norm(self, size: int) -> nnx.RMSNorm:
        return nnx.RMSNorm(size, epsilon=self.shape.norm_epsilon, dtype=self.dtype, rngs=self.rngs)
