"""The one place that decides which allocator a run has."""

from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.config.allocation import Allocation, name_of
from adaroll_jax.grpo.settings import Objective
from adaroll_jax.rewards.scoring import Rewards
from adaroll_solver import Allocator, Policy
from adaroll_solver.allocation.adaroll import SolvedPolicy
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
    """The one that is `given`, or is made of that class or policy, or else the strategy's."""
    if given is None and rewards.only_report:
        return Uniform(batch_size=settings.budget, group_size=1)
    if isinstance(given, Allocator) and hasattr(given, "most_rollouts"):
        allocator = given
    elif isinstance(given, Policy):
        allocator = _following(given, settings)
    elif given is None or (isinstance(given, type) and issubclass(given, Allocator)):
        allocator = settings.allocator(given)
    else:
        raise InputError(
            "allocator must be a subclass of Allocator, an instance whose constructor has called "
            "super().__init__(batch_size=..., group_size=...), or a result of solve_policy(), "
            f"not {given!r:.80}"
        )
    if isinstance(allocator, Auto) and (why := _why_plain(objective, rewards, has_own_advantage)):
        return Uniform(batch_size=allocator.batch_size, group_size=allocator.group_size, reason=why)
    if rewards.success is None and type(allocator) is not Uniform:
        name, cause = name_of(allocator), _unknown_success(rewards)
        raise InputError(f"The allocator {name!r} chooses by success, and {cause}.")
    return allocator


def _following(policy: Policy, settings: Allocation) -> Allocator:
    if (policy.batch_size, policy.budget) != (settings.batch_size, settings.budget):
        raise InputError(
            f"The policy divides {policy.budget} rollouts among {policy.batch_size} questions, and "
            f"a step has {settings.budget} for {settings.batch_size}. Solve it for those, or "
            "change Allocation.batch_size and Allocation.group_size."
        )
    return SolvedPolicy(policy, settings.waves)


def _why_plain(objective: Objective, rewards: Rewards, has_own_advantage: bool) -> str:
    """Why the default strategy must be plain GRPO, as far as the settings show; else empty."""
    if has_own_advantage or objective.advantage != "auto":
        return "the chosen advantage compares the rollouts of a group"
    return _unknown_success(rewards) if rewards.success is None else ""


def _unknown_success(rewards: Rewards) -> str:
    return (
        f"any of the rewards {', '.join(sorted(rewards.by_name))} could decide success. "
        "Name one in Data.success"
    )
