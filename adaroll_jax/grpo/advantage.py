"""The solver's advantages, with this package's names for functions and its errors."""

from typing import Any

import jax.numpy as jnp

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.references import find_named
from adaroll_solver import advantage
from adaroll_solver.advantage_formulas import ADVANTAGES as ADVANTAGES
from adaroll_solver.advantage_formulas import Advantage as Advantage
from adaroll_solver.arguments import is_torch


def advantages(
    rewards: Any,
    group_id: Any,
    num_groups: int | None = None,
    kind: str | Advantage = "grpo",
    valid: Any = None,
) -> Any:
    """Each rollout's advantage [N] within its group. Under jit, `num_groups` and `kind` are static.

    Args:
        rewards: [N], as a list or a NumPy, JAX or torch array. NaN marks a missing reward, which
            is masked.
        group_id: [N], a label of any kind for each rollout's group, in any order. Only "kalman"
            depends on the order.
        num_groups: the number of questions, which is needed only under jit. If it is given, labels
            that are numbers must be integers from 0 to `num_groups` − 1.
        kind: "grpo", "centered", "rloo", "maxrl", "median", "kalman", "multi_scale", or a
            function of (rewards, groups), which may be named as "module:function".
        valid: [N]. A rollout that is not valid gets 0 and does not affect its group.

    Returns:
        A float32 JAX array, or a torch tensor if `rewards` is one.
    """
    function = kind if callable(kind) else find_named("kind", kind, ADVANTAGES)
    if not is_torch(rewards):
        rewards = jnp.asarray(rewards, jnp.float32)
    try:
        return advantage.advantages(rewards, group_id, num_groups, function, valid)
    except advantage.AdvantageError as error:
        raise InputError(str(error)) from None
