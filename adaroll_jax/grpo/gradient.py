"""A whole batch's loss and gradient: jitted passes over the rollouts that have something to add."""

from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
import numpy as np

from adaroll_jax.grpo import loss
from adaroll_jax.grpo.experience import Experience
from adaroll_jax.grpo.packing import plan_bundles, row_widths, rows_that_fit
from adaroll_jax.grpo.settings import Objective
from adaroll_jax.model import lora
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import row_devices, sharding
from adaroll_jax.sampling.distribution import TokenDistribution

GAPS = ("logprob_gap", "routing_gap")  # between the sampler and this pass, for each token


class Gradient:
    """Called with weights and an `Experience`, which `is_stale` if earlier weights sampled it."""

    def __init__(
        self,
        network: Network,
        distribution: TokenDistribution,
        objective: Objective,
        micro_batch: int | None,
        jit: Callable[..., Any] = jax.jit,
        is_stale: bool = False,
    ) -> None:
        self._objective, self._micro_batch = objective, micro_batch
        self._network, self._own_anchor = network, is_stale or objective.rule().exact_ratio
        jit = partial(jit, compiler_options=network.compiler_options)
        self._devices = row_devices(network.mesh)
        everywhere = sharding(network.mesh, (), ())
        gradient = lora.split(network.param_shardings)[0]
        layout = loss.Totals._make([everywhere, gradient, everywhere, everywhere])
        add = partial(
            loss.add_bundle,
            network=network,
            distribution=distribution,
            objective=objective,
            is_stale=is_stale,
        )
        self.weigh = jit(partial(loss.weigh, objective=objective), out_shardings=everywhere)
        self.no_totals = jit(partial(loss.no_totals, objective=objective), out_shardings=layout)
        self.add_bundle = jit(add, out_shardings=layout, donate_argnums=0)
        self.compute_shared = jit(partial(loss.compute_shared, network=network))
        self.add_shared = jit(
            partial(loss.add_shared, network=network), out_shardings=layout, donate_argnums=0
        )

    def __call__(
        self,
        params: Params,
        reference: Params | None,
        experience: Experience,
        frozen: Params | None = None,
        anchor: chex.Array | None = None,
        first: bool = False,
    ) -> tuple[dict[str, float], Params, chex.Array]:
        """The metrics (`loss` among them), the gradient, and the `anchor` for a further pass.

        The ratio divides by `anchor`, which is at first the sampler's log-probabilities.
        `first` says that `params` have not yet learnt from this experience.
        """
        anchor = experience.logprobs if anchor is None else anchor
        weighted = jax.device_get(self.weigh(experience, anchor))
        lengths = np.array(loss.extent(weighted.mask).sum(axis=1))
        if self._objective.skips_rollouts:
            lengths[weighted.advantage == 0] = 0
        group_id, start = np.asarray(experience.group_id), experience.prompts.shared
        coarse = not self._network.on_cpu
        widths = row_widths(group_id, lengths, weighted.mask.shape[1], coarse)
        shared = loss.Shared()
        if len(start) and lengths.any():
            shared = self.compute_shared(params, reference, frozen, start)

        totals = self.no_totals(params, weighted, shared)
        for width in np.unique(widths[lengths > 0]).tolist():
            rollouts = weighted.narrowed(width)
            micro_batch = self._micro_batch or rows_that_fit(self._network, width)
            for bundle in plan_bundles(
                experience.prompts,
                group_id,
                lengths * (widths == width),
                width=width,
                micro_batch=min(micro_batch, len(lengths)),
                devices=self._devices,
                coarse=coarse,
            ):
                models = (params, reference, frozen, shared)
                totals = self.add_bundle(totals, *models, rollouts, bundle, first)
        if shared.policy:
            totals = self.add_shared(totals, params, frozen, start)
        metrics = {name: float(x) for name, x in jax.device_get(totals.metrics).items()}
        trained = int(weighted.mask[lengths > 0].sum())
        for name in metrics.keys() & GAPS:
            metrics[name] /= trained or np.nan
        metrics["clipped_tokens"] /= trained or 1
        if first and self._own_anchor:
            anchor = np.array(totals.logprobs)
        return metrics | {"trained_tokens": trained}, totals.gradient, anchor
