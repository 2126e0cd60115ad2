"""Rotary position embeddings, in the half-split layout of Hugging Face's weights."""

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.base.errors import check_name


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """In either spelling: `rope_parameters`, or `rope_scaling` beside `rope_theta`."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


class Rotation(NamedTuple):
    """The cosines and sines that rotate queries and keys according to their positions."""

    cos: jax.Array  # [R, 1, T, D/2]
    sin: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        """x [R, heads, T, D]. Dimensions beyond twice the waves' number stay as they are."""
        waves = self.cos.shape[-1]
        first, second, rest = jnp.split(x, [waves, 2 * waves], axis=-1)
        rotated = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate([*rotated, rest], axis=-1).astype(x.dtype)


@dataclass(frozen=True)
class LinearStretch:
    """Every frequency is divided by `factor`."""

    factor: float

    def __call__(self, frequencies: np.ndarray) -> np.ndarray:
        return frequencies / self.factor


@dataclass(frozen=True)
class Llama3Stretch:
    """Llama 3's RoPE scaling: low frequencies are divided by `factor`, and high ones are kept.

    The frequencies in between get a blend of the two.
    """

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def __call__(self, frequencies: np.ndarray) -> np.ndarray:
        turns = self.original_max_position_embeddings / (2 * np.pi / frequencies)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        kept = kept.clip(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


@dataclass(frozen=True)
class Yarn:
    """YaRN (arXiv 2309.00071): slows the long waves by `factor`, and sharpens attention."""

    factor: float
    original_positions: float
    attention_factor: float  # on queries and keys alike
    turns: tuple[float, float]  # in the original context: above the first a wave is kept as it is
    truncate: bool  # whether the blend starts and ends at whole dimensions

    @classmethod
    def from_hugging_face(cls, given: dict[str, Any], positions: int) -> Self:
        original = given.get("original_max_position_embeddings") or positions
        factor = given["factor"] or positions / original

        def sharpening(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(factor, 1))

        weights = [given.get(name) for name in ("mscale", "mscale_all_dim")]
        above, below = (given["mscale"], given["mscale_all_dim"]) if all(weights) else (1, 0)
        attention = given.get("attention_factor") or sharpening(above) / sharpening(below)
        turns = (given.get("beta_fast") or 32, given.get("beta_slow") or 1)
        return cls(factor, original, attention, turns, given.get("truncate", True))

    def __call__(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        waves = len(frequencies)
        # Wave i turns original_positions · theta^(−i / waves) / 2π times.
        first, last = (
            waves * math.log(self.original_positions / (2 * math.pi * turns), theta)
            for turns in self.turns
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * waves - 1)
        slowed = ((np.arange(waves) - first) / (last - first or 1e-3)).clip(0, 1)
        return (frequencies * (1 - slowed + slowed / self.factor)).astype(np.float32)


@dataclass(frozen=True)
class Rope:
    """The settings of a model's rotary position embedding (RoPE), which fix its frequencies."""

    theta: float = 10_000.0
    stretch: LinearStretch | Llama3Stretch | Yarn | None = None

    @classmethod
    def from_hugging_face(cls, config: dict[str, Any]) -> Self:
        given = rope_settings(config)
        kind = given.get("rope_type", given.get("type", "default"))
        check_name("its RoPE type", kind, ["default", "linear", "llama3", "yarn"])
        stretch: LinearStretch | Llama3Stretch | Yarn | None = None
        if kind == "linear":
            stretch = LinearStretch(float(given["factor"]))
        if kind == "llama3":
            stretch = Llama3Stretch(*(float(given[x.name]) for x in fields(Llama3Stretch)))
        if kind == "yarn":
            original = {k: x for k, x in config.items() if k == "original_max_position_embeddings"}
            stretch = Yarn.from_hugging_face(given | original, config["max_position_embeddings"])
        return cls(float(given.get("rope_theta", config.get("rope_theta", cls.theta))), stretch)

    def frequencies(self, head_size: int) -> np.ndarray:
        """[D/2], in radians a position."""
        plain = 1 / self.theta ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)
        if isinstance(self.stretch, Yarn):
            return self.stretch(plain, self.theta)
        return self.stretch(plain) if self.stretch else plain

    def rotation(self, positions: jax.Array, head_size: int) -> Rotation:
        """For positions [R, T]; computed once for all the layers."""
        angles = positions[:, None, :, None] * self.frequencies(head_size)
        waves = [jnp.cos(angles), jnp.sin(angles)]
        if isinstance(self.stretch, Yarn):
            waves = [wave * self.stretch.attention_factor for wave in waves]
        return Rotation(*jax.lax.optimization_barrier(waves))
