"""Plain GRPO: every question gets the same number of rollouts."""

from typing import TYPE_CHECKING

import numpy as np

from adaroll_jax.allocation.protocol import AllocatorState, Stateless, Tally

if TYPE_CHECKING:
    from adaroll_jax.config.allocation import Allocation


def fill_evenly(tally: Tally, count: int, *, group_size: int | np.ndarray) -> np.ndarray:
    """The next `count` rollouts towards groups of `group_size`, a question at a time."""
    return np.repeat(np.arange(len(tally.sizes)), group_size - tally.sizes)[:count]


class Uniform(Stateless):
    def __init__(self, settings: "Allocation") -> None:
        self.group_size = settings.group_size
        self.max_in_flight = settings.budget  # it waits for no outcome

    def choose(
        self, state: AllocatorState, questions: np.ndarray, tally: Tally, count: int
    ) -> np.ndarray:
        return fill_evenly(tally, count, group_size=self.group_size)
