"""The learning rate's schedule, AdamW, and clipping."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from adaroll_jax.base.errors import InputError
from adaroll_jax.grpo.settings import RATE, Optimizer


def learning_rates(settings: Optimizer) -> optax.Schedule:
    """The rate of each update, counted from 0. The first is above 0, so that it is not wasted."""
    peak = RATE if settings.learning_rate is None else settings.learning_rate
    warmup = settings.warmup_steps
    rising = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    if settings.schedule == "constant" or not settings.decay_steps:  # of a run with no step
        return rising
    updates = settings.decay_steps * settings.updates * settings.minibatches
    if updates <= warmup:
        raise InputError(
            f"the {settings.schedule} schedule would end after {updates} updates, within "
            f"Optimizer.warmup_steps = {warmup}. Set Optimizer.warmup_steps = {updates - 1} or "
            "less, or raise Optimizer.decay_steps."
        )
    if settings.schedule == "linear":
        falling = optax.linear_schedule(peak, peak * settings.final_rate_ratio, updates - warmup)
    else:
        falling = optax.cosine_decay_schedule(peak, updates - warmup, settings.final_rate_ratio)
    return optax.join_schedules([rising, falling], [warmup])


def reaches_zero(settings: Optimizer, steps: int) -> bool:
    """Whether the decay leaves a rate of 0 for some of a run's steps."""
    falls_to_zero = settings.schedule != "constant" and not settings.final_rate_ratio
    ends_early = (settings.decay_steps or steps) < steps
    return falls_to_zero and ends_early and settings.learning_rate != 0


def has_schedule(state: optax.OptState) -> bool:
    """Whether the optimiser counts its schedule's updates apart from its other state."""
    return any(map(_is_schedule, jax.tree.leaves(state, _is_schedule)))


def with_schedule_count(state: optax.OptState, least: int, most: int) -> optax.OptState:
    """Moves the optimiser to within these updates of its schedule, and keeps its moments."""

    def moved(node: Any) -> Any:
        if not _is_schedule(node):
            return node
        return node._replace(count=jnp.clip(node.count, least, most))

    return jax.tree.map(moved, state, is_leaf=_is_schedule)


def with_hyperparameters_of(fresh: optax.OptState, kept: optax.OptState) -> optax.OptState:
    """Under `optax.inject_hyperparams`, the rate is a part of the state, beside the moments."""

    def has_them(node: object) -> bool:
        return hasattr(node, "hyperparams")

    def renewed(old: Any, new: Any) -> Any:
        return old._replace(hyperparams=new.hyperparams) if has_them(old) else old

    return jax.tree.map(renewed, kept, fresh, is_leaf=has_them)


def _is_schedule(node: object) -> bool:
    return isinstance(node, optax.ScaleByScheduleState)


def clipped(
    settings: Optimizer, optimizer: optax.GradientTransformation | None = None
) -> optax.GradientTransformation:
    """`optimizer`, or else AdamW, on a gradient that is clipped to `max_grad_norm`."""

    def clip(gradient: optax.Updates, _: object) -> optax.Updates:
        # One factor: optax's own clipping makes XLA keep a second copy of the gradient.
        most = settings.max_grad_norm
        return optax.tree.scale(most / jnp.maximum(optax.tree.norm(gradient), most), gradient)

    optimizer = optimizer or optax.adamw(learning_rates(settings), **settings.options())
    return optax.chain(optax.stateless(clip), optimizer)
