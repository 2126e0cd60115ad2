"""How completions are drawn."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from adaroll_jax.checks import Settings
from adaroll_solver import Allocator


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    slots: int = 64  # the most rollouts that are decoded together
    decode_steps: int = 16  # the most tokens decoded before finished slots are refilled
    halvings: int = 3  # times that the pool may halve as it drains; each size is compiled

    def check(self) -> None:
        self.require_at_least(1, "max_new_tokens", "slots", "decode_steps")
        self.require("halvings", 0 <= self.halvings <= 16, "from 0 to 16")
        self.require("temperature", self.temperature > 0, "above 0, so that rollouts differ")
        self.require("top_p", 0 < self.top_p <= 1, "above 0 and at most 1")

    def under(self, allocator: Allocator) -> Self:
        """With no more slots than the allocator lets run at once."""
        return dataclasses.replace(self, slots=min(self.slots, allocator.max_in_flight))

    def prompt_room(self, allocator: Allocator) -> int:
        """The prompts that a training step holds: a fixed batch's, or one for each slot."""
        return min(max(allocator.batch_size, self.under(allocator).slots), allocator.most_groups)
