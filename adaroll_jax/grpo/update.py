"""Learning from a step's experience: its gradient, and the optimiser's update."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adaroll_jax.base.reuse import Reuse
from adaroll_jax.grpo.experience import Experience
from adaroll_jax.grpo.gradient import GAPS, Gradient
from adaroll_jax.grpo.optimizer import clipped, learning_rates
from adaroll_jax.grpo.settings import Objective, Optimizer
from adaroll_jax.model import lora
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import weight_shardings
from adaroll_jax.sampling.distribution import TokenDistribution


class Learner(NamedTuple):
    """The arrays on the devices that an update reads and replaces."""

    params: Params  # those that learn
    optimizer: optax.OptState
    reference: Params | None  # the weights at step 0; kept only for the KL term
    frozen: Params | None = None  # with LoRA, the base model

    @property
    def weights(self) -> Params:
        return lora.join(self.params, self.frozen)


class Update:
    """`init(params)` gives a `Learner`, and `learn(learner, experience)` the next one.

    Both consume their first argument, whose buffers are reused. `transformation` replaces the
    settings' optimiser. With `is_stale`, the experience is taken to come from earlier weights.
    """

    def __init__(
        self,
        network: Network,
        distribution: TokenDistribution,
        objective: Objective,
        optimizer: Optimizer,
        *,
        transformation: optax.GradientTransformation | None = None,
        is_stale: bool = False,
        reuse: Reuse | None = None,
        jit: Callable[..., Any] = jax.jit,
    ) -> None:
        self._objective, self._settings, self._is_stale = objective, optimizer, is_stale
        self._transformation = clipped(optimizer, transformation)
        self._rates = None if transformation else jax.jit(learning_rates(optimizer))
        # A user's function may have changed since an earlier run, so its programs are not shared.
        if reuse is None or (":" in objective.name and not objective.name.startswith(__package__)):
            reuse = Reuse()
        self.gradient = reuse.made(
            Gradient, network, distribution, objective, optimizer.micro_batch, jit, is_stale
        )
        shapes = jax.eval_shape(self._init, network.param_shapes)
        layout = weight_shardings(network.mesh, shapes)
        self.learner_shapes: Any = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, layout)
        self.init = jit(self._init, out_shardings=layout, donate_argnums=0)
        self.apply = jit(
            self._apply,
            out_shardings=(layout._replace(frozen=None), None),
            donate_argnums=0,
            compiler_options=network.compiler_options,
        )

    def learn(self, learner: Learner, experience: Experience) -> tuple[Learner, dict[str, float]]:
        """The metrics are the first epoch's, but `grad_norm` and `clipped_tokens` cover all."""
        return self.learn_and_score(learner, experience)[:2]

    def learn_and_score(
        self, learner: Learner, experience: Experience
    ) -> tuple[Learner, dict[str, float], Any]:
        """Also gives the log-probabilities [N, T] that the ratios divided by."""
        minibatches, anchor, rate = self._minibatches(experience), None, self._rate(learner)
        if len(minibatches) > 1 and (self._is_stale or self._objective.rule().exact_ratio):
            # Every minibatch divides by the pass of the weights as they are, so that comes first.
            anchor = self.gradient(
                learner.params, learner.reference, experience, learner.frozen, first=True
            )[2]
        passes: list[dict[str, float]] = []
        norms = []
        for minibatch in minibatches * self._settings.updates:
            first = not passes and len(minibatches) == 1
            metrics, gradient, anchor = self.gradient(
                learner.params, learner.reference, minibatch, learner.frozen, anchor, first
            )
            # The frozen arrays stay the same objects, which is how the sampler recognises them.
            learned, norm = self.apply(learner._replace(frozen=None), gradient)
            learner = learned._replace(frozen=learner.frozen)
            del gradient  # before the next is made
            passes.append(metrics)
            norms.append(float(norm))
        epoch = {name: [x[name] for x in passes[: len(minibatches)]] for name in passes[0]}
        return (
            learner,
            {
                **{name: float(np.mean(values)) for name, values in epoch.items()},
                # Later minibatches have seen the weights move.
                **{name: epoch[name][0] for name in GAPS if name in epoch},
                "trained_tokens": sum(epoch["trained_tokens"]),
                "clipped_tokens": float(np.mean([x["clipped_tokens"] for x in passes])),
                "grad_norm": float(np.max(norms)),
                **rate,
            },
            anchor,
        )

    def _rate(self, learner: Learner) -> dict[str, float]:
        """That of the next update, as a metric. A user's optimiser has none."""
        if self._rates is None:
            return {}
        count = optax.tree.get(learner.optimizer, "ScaleByScheduleState").count
        return {"learning_rate": float(self._rates(np.asarray(count)))}

    def _minibatches(self, experience: Experience) -> list[Experience]:
        """The groups are dealt out in turn. They come in a shuffled order already."""
        group_id, weights = np.asarray(experience.group_id), np.asarray(experience.weights)
        groups = np.unique(group_id[weights > 0])
        count = max(min(self._settings.minibatches, len(groups)), 1)
        dealt = (np.isin(group_id, groups[turn::count]) for turn in range(count))
        return [experience._replace(weights=weights * mask) for mask in dealt]

    def _init(self, params: Params) -> Learner:
        params, frozen = lora.split(params)
        reference = jax.tree.map(jnp.copy, params) if self._objective.kl else None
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
