"""Beliefs about a question's pass rate."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np


@dataclass(frozen=True)
class Beta:
    """Pass rates drawn from Beta(alpha, beta)."""

    alpha: float
    beta: float

    def __post_init__(self) -> None:
        for name in ("alpha", "beta"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise ValueError(f"a prior's {name} must be a finite number above 0, not {value!r}")
            object.__setattr__(self, name, float(value))

    def success_chance(self, successes: np.ndarray, failures: np.ndarray) -> np.ndarray:
        """The chance that the next rollout succeeds: (α + s) / (α + β + s + f)."""
        return (self.alpha + successes) / (self.alpha + self.beta + successes + failures)
