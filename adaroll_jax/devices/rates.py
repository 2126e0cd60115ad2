"""What one device can do at best: its rate of arithmetic, and of reading memory."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp


def _best_seconds(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    times = []
    for _ in range(8):
        started = time.perf_counter()
        x = function(x).block_until_ready()
        times.append(time.perf_counter() - started)
    return min(times)


def matmul_rate(dtype: str) -> float:
    """Operations a second on one device, in a large square product."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    square = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    return 2 * size**3 / _best_seconds(lambda _: square(x), x)


def memory_rate() -> float:
    """Bytes a second on one device, read and written in place."""
    x = jnp.zeros(2**28)
    return 2 * x.nbytes / _best_seconds(jax.jit(lambda x: x + 1, donate_argnums=0), x)
