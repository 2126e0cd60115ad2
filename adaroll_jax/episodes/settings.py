"""What answers the model's replies."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import PositiveFloat

from adaroll_jax.base.settings import AS_TUPLE, Reference, Settings


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings(Settings):
    """The part of `Data` that names the tools, the environment and the agent."""

    tools: Annotated[tuple[Reference, ...], AS_TUPLE] = ()  # functions that the model may call
    environment: Reference | None = None  # a class whose instances are episodes
    agent: Reference | None = None  # a function of (row, base_url, api_key)
    # The deadline of a tool or of an environment's step, and of an agent between two calls.
    turn_seconds: PositiveFloat = 60.0
    # The environment's, for an episode that a limit ends. None: the batch's worst, and at most 0.
    unfinished_reward: float | None = None
