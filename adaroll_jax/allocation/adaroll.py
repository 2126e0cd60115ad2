"""AdaRoll: a policy solved ahead of training names each rollout's question."""

import math
from typing import TYPE_CHECKING

import numpy as np

from adaroll_jax.allocation.protocol import AllocatorState, Stateless, Tally
from adaroll_jax.checks import InputError
from adaroll_solver import solve_policy

if TYPE_CHECKING:
    from adaroll_jax.allocation.settings import Allocation


class AdaRoll(Stateless):
    def __init__(self, settings: "Allocation") -> None:
        try:
            self.policy = solve_policy(
                settings.batch_size,
                settings.budget,
                utility=settings.utility,
                prior=settings.prior,
                min_group=settings.min_group,
                max_group=settings.max_group,
            )
        except ValueError as error:
            raise InputError(f"Allocation: {error}") from None
        # A rollout that starts before any outcome is known cannot adapt to one.
        self.max_in_flight = math.ceil(settings.budget / settings.waves)

    def choose(
        self, state: AllocatorState, questions: np.ndarray, tally: Tally, count: int
    ) -> np.ndarray:
        return self.policy.choose(tally.successes, tally.failures, tally.pending, count)
