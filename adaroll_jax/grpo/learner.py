"""The weights with their optimiser's state, and the step that a gradient makes them take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adaroll_jax.grpo.optimizer import clipped, learning_rates
from adaroll_jax.grpo.settings import Optimizer
from adaroll_jax.model import lora
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import weight_shardings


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
    settings' optimiser.
    """

    def __init__(
        self,
        network: Network,
        settings: Optimizer,
        transformation: optax.GradientTransformation | None,
        keeps_reference: bool,
        jit: Callable[..., Any] = jax.jit,
    ) -> None:
        self._transformation = clipped(settings, transformation)
        self._rates = None if transformation else jax.jit(learning_rates(settings))
        self._keeps_reference = keeps_reference
        shapes = jax.eval_shape(self._init, network.param_shapes)
        layout = weight_shardings(network.mesh, shapes)
        self.shapes: Any = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, layout)
        self.init = jit(self._init, out_shardings=layout, donate_argnums=0)
        self.apply = jit(
            self._apply,
            out_shardings=(layout._replace(frozen=None), None),
            donate_argnums=0,
            compiler_options=network.compiler_options,
        )

    def rate(self, learner: Learner) -> dict[str, float]:
        """That of the next update, as a metric. A user's optimiser has none."""
        if self._rates is None:
            return {}
        count = optax.tree.get(learner.optimizer, "ScaleByScheduleState").count
        return {"learning_rate": float(self._rates(np.asarray(count)))}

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
