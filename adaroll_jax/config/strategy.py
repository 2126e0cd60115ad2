"""The one place that decides which allocator a run has."""

from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.config.allocation import Allocation, name_of
from adaroll_jax.grpo.settings import Objective
from adaroll_jax.rewards.scoring import Rewards
from adaroll_solver import Allocator
from adaroll_solver.allocation.auto import Auto
from adaroll_solver.allocation.uniform import Uniform


def choose_allocator(
    settings: Allocation,
    objective: Objective,
    rewards: Rewards,
    given: Any = None,
    *,
    has_own_advantage: bool = False,
) -> Allocator:
    """The one that is `given`, or is made of that class, or else that of the settings' strategy."""
    if isinstance(given, Allocator) and hasattr(given, "most_rollouts"):
        allocator = given
    elif given is None or (isinstance(given, type) and issubclass(given, Allocator)):
        allocator = settings.allocator(given)
    else:
        raise InputError(
            "allocator must be a subclass of Allocator, or an instance whose constructor has "
            f"called super().__init__(batch_size=..., group_size=...), not {given!r:.80}"
        )
    if isinstance(allocator, Auto):
        allocator.groups_needed = _why_plain_grpo(objective, rewards, has_own_advantage)
    elif rewards.success is None and type(allocator) is not Uniform:
        raise InputError(
            f"The allocator {name_of(allocator)!r} chooses by success, and any of the rewards "
            f"{', '.join(rewards.by_name)} could decide that. Name one in Data.success."
        )
    return allocator


def _why_plain_grpo(objective: Objective, rewards: Rewards, has_own_advantage: bool) -> str:
    """What rules "until_solved" out before any rollout is seen; empty if nothing does."""
    if (
        has_own_advantage
        or objective.advantage_name != Objective(name=objective.name).advantage_name
    ):
        return "the chosen advantage compares the rollouts of a group"
    counted = [x for x, weight in rewards.weights.items() if weight or not rewards.success]
    return "there are several rewards" if len(counted) > 1 else ""
