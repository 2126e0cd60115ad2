"""Traces a user's advantage and objective, so that a mistake shows before any sampling."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.references import is_reference
from adaroll_jax.grpo.objective import asked_of
from adaroll_jax.grpo.settings import Objective
from adaroll_solver import Groups


def check_hooks(
    objective: Objective,
    own: Callable[..., jax.Array] | None = None,
    reward_names: Sequence[str] = (),
) -> None:
    """`own` replaces the objective's advantage. With no `reward_names`, it may ask for any."""
    if not (own or is_reference(objective.name) or is_reference(objective.advantage)):
        return
    rewards, table = jnp.zeros(3), jnp.zeros((3, 2))
    mask, tokens = table == 0, table.astype(int)
    offers = {
        "lengths": mask.sum(axis=1),
        "mask": mask,
        "tokens": tokens,
        "logprobs": table,
        "rewards_by_name": dict.fromkeys(reward_names, rewards) or defaultdict(lambda: rewards),
    }

    listed = f" (the rewards are {', '.join(reward_names)})" * bool(reward_names)
    named = "advantage" if own else f"Objective.advantage {objective.advantage!r}"
    with _blamed(named, f"(rewards [N], groups) that gives [N] or [N, T]{listed}"):
        formula, groups = own or objective.formula(), Groups(tokens[:, 0], mask[:, 0], 1)
        asked = {name: offers[name] for name in asked_of(formula, 2, offers)}
        shape = jax.eval_shape(lambda x, more: formula(x, groups, **more), rewards, asked).shape
        if shape not in (rewards.shape, table.shape):
            raise ValueError(f"it gave the shape {shape} for N = 3 and T = 2")

    def loss(advantage: jax.Array, logprobs: jax.Array) -> jax.Array:
        rule = objective.rule()
        losses = rule.token_losses(table, advantage, mask, table, logprobs)
        return rule.average_within(2)(mask, rewards) * losses

    form = f"(log_ratio [N, T], advantage {'[N, T]' if shape[1:] else '[N]'}, mask [N, T])"
    with _blamed(f"Objective.name {objective.name!r}", f"{form} that gives [N, T]"):
        jax.eval_shape(loss, jnp.zeros(shape), table)


@contextlib.contextmanager
def _blamed(what: str, form: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it is the user's code
        raise InputError(f"{what} must be a JAX function of {form}: {first_line(error)}") from error
