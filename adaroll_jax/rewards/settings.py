"""How replies are scored."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from adaroll_jax.base.settings import Name, Reference, Settings

NamedRewards = Annotated[dict[Name, Reference], Field(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Settings):
    """The part of `Data` that names the rewards, and says how they are called."""

    reward: Reference | NamedRewards | None = field(default=None, hash=False)  # None: maths
    # By name, and 1 if left out; or a list in the rewards' order, which `make_rewards` names.
    reward_weights: dict[Name, float] | list[float] = field(default_factory=dict, hash=False)
    success: Name | None = None  # the reward that must reach 1; None: the evident one, if any
    reward_seconds: PositiveFloat | None = None  # for one call of a user's reward; None: 60
    # Calls that run at once, in threads. None: plain ones run in the main thread, one at a time.
    reward_workers: Annotated[int, Field(ge=0, le=4096)] | None = None
    reward_lag: NonNegativeInt = 0  # later rollouts that finish before the allocator hears of one
    # An answer that algebra cannot settle in this time is wrong.
    grading_seconds: Annotated[float, Field(gt=0, le=3600)] = 5.0
    grading_workers: PositiveInt = 2  # processes, started only if an answer needs algebra
    strict_grading: bool = False  # the maths grader reads only a marked answer
