"""The GRPO step: a batch's gradient, and the optimiser's update."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adaroll_jax.base.reuse import Reuse
from adaroll_jax.grpo.advantage import Advantage
from adaroll_jax.grpo.batch import Batch
from adaroll_jax.grpo.gradient import Gradient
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
    """`init(params)` gives a `Learner`, and `step(learner, batch)` the next one and its metrics.

    Both consume their first argument, whose buffers are reused. `advantage` and `transformation`
    replace those of the settings.
    """

    def __init__(
        self,
        network: Network,
        distribution: TokenDistribution,
        objective: Objective,
        optimizer: Optimizer,
        *,
        advantage: Advantage | None = None,
        transformation: optax.GradientTransformation | None = None,
        reuse: Reuse | None = None,
        jit: Callable[..., Any] = jax.jit,
    ) -> None:
        self._objective, self._settings = objective, optimizer
        self._transformation = clipped(optimizer, transformation)
        self._rates = None if transformation else jax.jit(learning_rates(optimizer))
        # A user's function may have changed since an earlier run, so its programs are not shared.
        if reuse is None or advantage or ":" in objective.name + objective.advantage:
            reuse = Reuse()
        self.gradient = reuse.made(
            Gradient, network, distribution, objective, optimizer.micro_batch, advantage, jit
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

    def step(self, learner: Learner, batch: Batch) -> tuple[Learner, dict[str, float]]:
        """The metrics are the first epoch's, but `grad_norm` and `clipped_tokens` cover all."""
        minibatches = list(self._minibatches(batch))
        if len(minibatches) > 1 and self._objective.rule().exact_ratio:
            # Every minibatch divides by the sampling weights' own pass, so that comes first.
            batch = self._gradient(learner, batch, first=True)[2]
        passes: list[dict[str, float]] = []
        norms = []
        for minibatch in minibatches * self._settings.updates:
            first = not passes and len(minibatches) == 1
            metrics, gradient, batch = self._gradient(
                learner, batch._replace(minibatch=minibatch), first=first
            )
            # The frozen arrays stay the same objects, which is how the sampler recognises them.
            learned, norm = self.apply(learner._replace(frozen=None), gradient)
            learner = learned._replace(frozen=learner.frozen)
            del gradient  # before the next is made
            passes.append(metrics)
            norms.append(float(norm))
        epoch = {name: [x[name] for x in passes[: len(minibatches)]] for name in passes[0]}
        return learner, {
            **{name: float(np.mean(values)) for name, values in epoch.items()},
            "logprob_gap": epoch["logprob_gap"][0],  # later ones have seen the weights move
            "trained_tokens": sum(epoch["trained_tokens"]),
            "clipped_tokens": float(np.mean([x["clipped_tokens"] for x in passes])),
            "grad_norm": float(np.max(norms)),
        }

    def learning_rate(self, learner: Learner) -> dict[str, float]:
        """That of the next update, as a metric. A user's optimiser has none."""
        if self._rates is None:
            return {}
        count = optax.tree.get(learner.optimizer, "ScaleByScheduleState").count
        return {"learning_rate": float(self._rates(count))}

    def _gradient(
        self, learner: Learner, batch: Batch, *, first: bool
    ) -> tuple[dict[str, float], Params, Batch]:
        return self.gradient(learner.params, learner.reference, batch, learner.frozen, first=first)

    def _minibatches(self, batch: Batch) -> Iterator[np.ndarray | None]:
        """Masks [N] that deal out the groups in turn. Groups come in a shuffled order already."""
        group_id, counted = np.asarray(batch.group_id), np.asarray(batch.valid)
        if batch.weights is not None:
            counted = counted & (np.asarray(batch.weights) != 0)
        groups = np.unique(group_id[counted])
        count = min(self._settings.minibatches, len(groups))
        if count <= 1:
            yield None
        else:
            yield from (np.isin(group_id, groups[turn::count]) for turn in range(count))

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
