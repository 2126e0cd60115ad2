"""How completions are drawn."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from adaroll_jax.base.settings import AS_TUPLE, Settings, satisfying
from adaroll_solver import Allocator

StopString = Annotated[str, satisfying(lambda x: 0 < len(x) <= 256, "1 to 256 characters long")]


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    """How completions are drawn, and how many at a time."""

    max_new_tokens: PositiveInt = 256
    temperature: Annotated[float, satisfying(lambda x: x > 0, "above 0, so rollouts differ")] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0  # only so many of the likeliest tokens are drawn from; 0: all
    stop: Annotated[tuple[StopString, ...], AS_TUPLE] = ()  # a completion ends with any of these
    slots: PositiveInt = 64  # the most rollouts that are decoded together
    decode_steps: PositiveInt = 16  # the most tokens decoded before finished slots are refilled
    # The times that the pool may halve as it drains. Each size is compiled.
    halvings: Annotated[int, Field(ge=0, le=16)] = 3
    # The rest apply only with tools or an environment.
    max_turns: PositiveInt = 8  # the most replies in an episode
    max_episode_tokens: PositiveInt = 4096  # after the prompt, the other turns included
    # Decoding pauses for the tools once this share of the episodes in the slots wait for them.
    waiting_share: Annotated[float, Field(ge=0, le=1)] = 0.25

    def under(self, allocator: Allocator) -> Self:
        """With no more slots than the allocator lets run at once."""
        return dataclasses.replace(self, slots=min(self.slots, allocator.max_in_flight))

    def prompt_room(self, allocator: Allocator) -> int:
        """The prompts that a training step holds: a fixed batch's, or one for each slot."""
        return min(max(allocator.batch_size, self.under(allocator).slots), allocator.most_groups)
