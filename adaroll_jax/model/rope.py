"""Rotary position embeddings, in the half-split layout of Hugging Face's weights."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.checks import check_name


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0

    @classmethod
    def from_hugging_face(cls, config: dict[str, Any]) -> Self:
        """Reads either spelling: `rope_parameters`, or `rope_theta` beside `rope_scaling`."""
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        kind = given.get("rope_type", given.get("type", "default"))
        check_name("its RoPE type", kind, ["default"])
        return cls(theta=float(given.get("rope_theta", config.get("rope_theta", cls.theta))))

    def frequencies(self, head_size: int) -> np.ndarray:
        """[D/2], in radians a position."""
        return 1 / self.theta ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """x [R, heads, T, D] at positions [R, T]."""
        angles = positions[:, None, :, None] * self.frequencies(x.shape[-1])
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second = jnp.split(x, 2, axis=-1)
        rotated = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
