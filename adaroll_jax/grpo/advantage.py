"""The solver's advantages, as a JAX program wants them."""

from typing import Any

import jax.numpy as jnp

import adaroll_solver
from adaroll_jax.base.references import find_named
from adaroll_solver.advantage import ADVANTAGES, Advantage
from adaroll_solver.arguments import is_torch


def advantages(
    rewards: Any,
    group_id: Any,
    num_groups: int | None = None,
    kind: str | Advantage = "grpo",
    valid: Any = None,
) -> Any:
    """`adaroll_solver.advantages`, which gives each rollout's advantage [N] within its group.

    Here a list or a NumPy array gives a JAX array, and `kind` may also be "module:function".
    """
    formula = kind if callable(kind) else find_named("kind", kind, ADVANTAGES)
    rewards = rewards if is_torch(rewards) else jnp.asarray(rewards, jnp.float32)
    return adaroll_solver.advantages(rewards, group_id, num_groups, formula, valid)
