"""The matrix products, each in the precision and the form that is fastest, both ways."""

from functools import partial

import jax
import jax.numpy as jnp

# Without this, accelerators round float32 operands. It costs bfloat16 nothing.
PRECISION = jax.lax.Precision.HIGHEST

_einsum = partial(jnp.einsum, precision=PRECISION, preferred_element_type=jnp.float32)
matmul = partial(jnp.matmul, precision=PRECISION)
# Takes one operand out of a stack, without the arithmetic that would wrap a negative index.
entry_at = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)


def product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An `einsum` of two arrays with a float32 result.

    The result's cotangent is float32 too, and by itself would make both backward products
    float32, which an accelerator computes many times more slowly. So it is rounded first.
    """
    multiply = _einsum if left.dtype == jnp.float32 else _narrow_product
    return multiply(subscripts, left, right)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _narrow_product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return _einsum(subscripts, left, right)


def _narrow_backward(
    subscripts: str, operands: tuple[jax.Array, ...], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    (left, right), (a, b, result) = operands, subscripts.replace("->", ",").split(",")
    cotangent = cotangent.astype(left.dtype)
    return (
        _einsum(f"{result},{b}->{a}", cotangent, right).astype(left.dtype),
        _einsum(f"{result},{a}->{b}", cotangent, left).astype(right.dtype),
    )


_narrow_product.defvjp(lambda subscripts, *xs: (_einsum(subscripts, *xs), xs), _narrow_backward)


def times_transposed(x: jax.Array, weights: jax.Array) -> jax.Array:
    """x [..., in] · weights [out, in]ᵀ, computed as (weights · xᵀ)ᵀ.

    A CPU repacks the right operand on every product. With few rows in x that costs as much as the
    product, so the weights go on the left. The barriers keep XLA from swapping them back.
    """
    columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
    result = matmul(weights, columns, preferred_element_type=jnp.float32)
    return jax.lax.optimization_barrier(result).T.reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def times(x: jax.Array, weights: jax.Array) -> jax.Array:
    """x [..., in] · weights [in, out], with the weights' gradient in the form that is fastest."""
    return matmul(x, weights)


def _times_backward(
    operands: tuple[jax.Array, ...], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, weights = operands

    def on_cpu(x: jax.Array, cotangent: jax.Array) -> jax.Array:
        # By itself XLA transposes the wider operand, and computes its activation again to do so.
        x, cotangent = (a.reshape(-1, a.shape[-1]) for a in (x, cotangent))
        if x.shape[1] > 2 * cotangent.shape[1]:
            return elsewhere(*jax.lax.optimization_barrier((x, cotangent)))
        return matmul(jax.lax.optimization_barrier(x.T), cotangent)

    def elsewhere(x: jax.Array, cotangent: jax.Array) -> jax.Array:
        tokens = tuple(range(x.ndim - 1))
        return jax.lax.dot_general(x, cotangent, ((tokens, tokens), ((), ())), PRECISION)

    return (
        jnp.einsum("...o,io->...i", cotangent, weights, precision=PRECISION),
        jax.lax.platform_dependent(x, cotangent, cpu=on_cpu, default=elsewhere),
    )


times.defvjp(lambda x, weights: (matmul(x, weights), (x, weights)), _times_backward)
