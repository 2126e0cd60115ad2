"""The weights with their optimiser's state, and the step that a gradient makes them take."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adaroll_jax.grpo.optimizer import clipped, learning_rates
from adaroll_jax.grpo.settings import Optimizer
from adaroll_jax.model import lora
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import bytes_a_chip, laid_out_as, weight_shardings

UPDATE_SHARE = 0.25  # of a device's memory, for the update's activations and logits
WORTH_MOVING = 0.2  # the share of that memory from which the moments repay their two transfers

Move = Callable[[optax.OptState], optax.OptState]


class Learner(NamedTuple):
    """The arrays on the devices that an update reads and replaces."""

    params: Params  # those that learn
    optimizer: optax.OptState
    reference: Params | None  # the weights at step 0; kept only for the KL term
    frozen: Params | None = None  # with LoRA, the base model

    @property
    def weights(self) -> Params:
        return lora.join(self.params, self.frozen)


class Descent:
    """`init(params)` gives a `Learner`, and `apply(learner, gradient)` the next one and a norm.

    Both consume their first argument, whose buffers are reused. `transformation` replaces the
    settings' optimiser. Between updates, its moments wait on the host if the gradient needs their
    memory, or if the engine's `cache_bytes` do and they are large.
    """

    def __init__(
        self,
        network: Network,
        settings: Optimizer,
        transformation: optax.GradientTransformation | None,
        keeps_reference: bool,
        cache_bytes: int = 0,
        jit: Callable[..., Any] = jax.jit,
        teacher_bytes: int = 0,
    ) -> None:
        self._transformation = clipped(settings, transformation)
        self._rates = None if transformation else jax.jit(learning_rates(settings))
        self._keeps_reference = keeps_reference
        shapes = jax.eval_shape(self._init, network.param_shapes)
        layout = weight_shardings(network.mesh, shapes)
        self.shapes: Any = jax.tree.map(laid_out_as, shapes, layout)
        self._step = jit(
            self._apply,
            out_shardings=(layout._replace(frozen=None), None),
            donate_argnums=0,
            compiler_options=network.compiler_options,
        )
        self._start = jit(self._init, out_shardings=layout, donate_argnums=0)
        self.resident = self.shapes  # what stays on the devices between updates
        self.moments_on_host = _lack_room(self.shapes, network.memory, cache_bytes, teacher_bytes)
        if self.moments_on_host:  # counters and hyperparameters stay where they are
            self.fetched = moments = self.shapes.optimizer  # as they are during an update
            waiting = jax.tree.map(
                lambda x: _on_host(x.sharding) if x.ndim else x.sharding, moments
            )
            self.fetch: Move = partial(_moved, layout.optimizer)
            self.put_away: Move = partial(_moved, waiting)
            counters = jax.tree.map(lambda x: None if x.ndim else x, moments)
            self.resident = self.shapes._replace(optimizer=counters)
            layout = layout._replace(optimizer=waiting)
            self.shapes = jax.tree.map(laid_out_as, shapes, layout)

    def init(self, params: Params) -> Learner:
        return self._at_rest(self._start(params))

    def apply(self, learner: Learner, gradient: Params) -> tuple[Learner, jax.Array]:
        if self.moments_on_host:
            learner = learner._replace(optimizer=self.fetch(learner.optimizer))
        learner, norm = self._step(learner, gradient)
        return self._at_rest(learner), norm

    def rate(self, learner: Learner) -> dict[str, float]:
        """That of the next update, as a metric. A user's optimiser has none."""
        if self._rates is None:
            return {}
        count = optax.tree.get(learner.optimizer, "ScaleByScheduleState").count
        return {"learning_rate": float(self._rates(np.asarray(count)))}

    def _at_rest(self, learner: Learner) -> Learner:
        if not self.moments_on_host:
            return learner
        return learner._replace(optimizer=self.put_away(learner.optimizer))

    def _init(self, params: Params) -> Learner:
        params, frozen = lora.split(params)
        reference = jax.tree.map(jnp.copy, params) if self._keeps_reference else None
        return Learner(params, self._transformation.init(params), reference, frozen)

    def _apply(self, learner: Learner, gradient: Params) -> tuple[Learner, jax.Array]:
        updates, moments = self._transformation.update(gradient, learner.optimizer, learner.params)
        norm = optax.tree.norm(gradient)
        # One gradient that is not finite would ruin the weights and every later checkpoint.
        params, moments = optax.tree.where(
            jnp.isfinite(norm),
            (optax.apply_updates(learner.params, updates), moments),
            (learner.params, learner.optimizer),
        )
        return learner._replace(params=params, optimizer=moments), norm


def _lack_room(learner: Learner, memory: int | None, cache_bytes: int, teacher_bytes: int) -> bool:
    if not memory:
        return False
    held, moments = bytes_a_chip(learner) + teacher_bytes, bytes_a_chip(learner.optimizer)
    if held + bytes_a_chip(learner.params) > (1 - UPDATE_SHARE) * memory:
        return moments > 0
    return held + cache_bytes > memory and moments >= WORTH_MOVING * memory


def _on_host(layout: jax.NamedSharding) -> jax.NamedSharding:
    return layout.with_memory_kind("pinned_host")


def _moved(layout: Any, state: optax.OptState) -> optax.OptState:
    """The old arrays are freed at once, though the caller may still name them."""
    moved = jax.block_until_ready(jax.device_put(state, layout))
    for array in jax.tree.leaves(state):
        if array.ndim:
            array.delete()
    return moved
