"""The figures of `adaroll bench`."""

import statistics
from collections.abc import Callable
from typing import Any

import jax

from adaroll_jax.devices.random_steps import random_steps, uneven_lengths
from adaroll_jax.devices.rates import matmul_rate, memory_rate
from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.settings import Model
from adaroll_jax.sampling.settings import Sampling


def measure(
    shape: Architecture,
    model: Model,
    sampling: Sampling,
    *,
    questions: int,
    micro_batch: int,
    rounds: int,
) -> dict[str, Any]:
    """A figure that was timed is [median, least, most] over the rounds."""
    devices = jax.device_count()
    matmul, memory = devices * matmul_rate(model.dtype), devices * memory_rate()
    _, *steps = random_steps(
        shape,
        model,
        sampling,
        uneven_lengths(0.3 * sampling.max_new_tokens, sampling.max_new_tokens),
        questions=questions,
        micro_batch=micro_batch,
        seeds=[0] * (rounds + 1),  # the same shapes, so only the first step compiles
    )

    def spread(figure: Callable[[dict[str, Any]], float]) -> list[float]:
        return [pick(list(map(figure, steps))) for pick in (statistics.median, min, max)]

    return {
        "device": jax.devices()[0].device_kind,
        "devices": devices,
        "dtype": model.dtype,
        "tokens": steps[0]["tokens"],
        "occupancy": steps[0]["occupancy"],
        "matmul_rate": matmul,
        "memory_rate": memory,
        "tokens_per_second": spread(
            lambda x: x["tokens"] / (x["prefill"] + x["decode"] + x["update"])
        ),
        "decode_tokens_per_second": spread(lambda x: x["tokens"] / x["decode"]),
        "update_share": spread(lambda x: x["update_operations"] / x["update"] / matmul),
        "decode_share": spread(lambda x: x["decode_bytes"] / x["decode"] / memory),
    }
