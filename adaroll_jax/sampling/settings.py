"""How completions are drawn."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.settings import AS_TUPLE, Settings, Share, satisfying
from adaroll_jax.sampling.distribution import TokenDistribution

USUAL_SLOTS = 64  # where the memory does not decide
StopString = Annotated[str, satisfying(lambda x: 0 < len(x) <= 256, "1 to 256 characters long")]


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    """How completions are drawn, and how many at a time."""

    max_new_tokens: PositiveInt = 256
    temperature: Annotated[float, satisfying(lambda x: x > 0, "above 0, so rollouts differ")] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0  # only so many of the likeliest tokens are drawn from; 0: all
    min_p: Share = 0.0  # a token must be at least this share as likely as the likeliest
    stop: Annotated[tuple[StopString, ...], AS_TUPLE] = ()  # a completion ends with any of these
    # The most rollouts that are decoded together. None: as many as an accelerator's memory holds.
    slots: PositiveInt | None = None
    decode_steps: PositiveInt = 16  # the most tokens decoded before finished slots are refilled
    # The times that the slots may halve as they drain. Each size is compiled.
    halvings: Annotated[int, Field(ge=0, le=16)] = 3
    # The rest apply only with tools, an environment or an agent.
    max_turns: PositiveInt = 8  # the most replies in an episode
    max_episode_tokens: PositiveInt = 4096  # after the prompt, the other turns included
    # Decoding pauses for the tools once this share of the episodes in the slots wait for them.
    waiting_share: Annotated[float, Field(ge=0, le=1)] = 0.25

    def distribution(self, vocab_size: int, temperature: float | None = None) -> TokenDistribution:
        temperature = self.temperature if temperature is None else temperature
        return TokenDistribution(vocab_size, temperature, self.top_p, self.top_k, self.min_p)

    def most_tokens(self, positions: int, longest_prompt: int, has_turns: bool) -> int:
        """How many may follow a prompt, in a model of so many positions."""
        if longest_prompt + self.max_new_tokens > positions:
            raise InputError(
                f"the longest prompt ({longest_prompt} tokens) and Sampling.max_new_tokens = "
                f"{self.max_new_tokens} pass the model's {positions} positions. "
                "Lower that, or Data.max_prompt_tokens."
            )
        if not has_turns:
            return self.max_new_tokens
        wanted = f"at least Sampling.max_new_tokens = {self.max_new_tokens}"
        self.require("max_episode_tokens", self.max_episode_tokens >= self.max_new_tokens, wanted)
        return min(self.max_episode_tokens, positions - longest_prompt)
