"""A minibatch's loss and its gradient, from jitted passes over its bundles.

A bundle is a few prompts with all their sequences. The cache of its prompts is called `prefixes`,
and that of a start which every prompt has is called `shared`. Each is computed once, forwards and
backwards. The layers add their gradient straight into an `accumulator`, which saves a copy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adaroll_jax.grpo.experience import Minibatch, Rows, extent
from adaroll_jax.grpo.logprobs import MicroBatch, score_micro_batch, written
from adaroll_jax.grpo.objective import k3_divergence, truncated_importance
from adaroll_jax.grpo.packing import Bundle, plan_bundles
from adaroll_jax.grpo.settings import Objective
from adaroll_jax.grpo.teacher import Distillation, TeacherState
from adaroll_jax.model.kv_cache import KVCache
from adaroll_jax.model.lora import join, split
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import sharding
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import prefill, prefill_shared

Metrics = dict[str, jax.Array]
GAPS = ("logprob_gap", "routing_gap")  # between the sampler and this pass, for each token
PROBE_SIZE = 128  # a cosine between two projections of this size is within about 0.1


class Totals(NamedTuple):
    """What the bundles of a minibatch have added up so far."""

    metrics: Metrics  # sums over sequences
    gradient: Params  # of the one named "loss"
    logprobs: jax.Array  # [N, T], as this pass computed them
    projections: jax.Array  # [N, PROBE_SIZE], of each sequence's part of the gradient
    shared_gradient: KVCache | None  # for the prompts' shared start; `add_shared` takes it further


class Computed(NamedTuple):
    """What one pass over a minibatch gives. The arrays are as in `Totals`."""

    metrics: dict[str, float]  # `loss` is among them
    gradient: Params
    logprobs: jax.Array
    projections: jax.Array


class Gradient:
    """Called with weights and a `Minibatch`, which `is_stale` if earlier weights sampled it."""

    def __init__(
        self,
        network: Network,
        distribution: TokenDistribution,
        objective: Objective,
        micro_batch: int | None,
        jit: Callable[..., Any] = jax.jit,
        is_stale: bool = False,
        distillation: Distillation | None = None,
    ) -> None:
        self._network, self._micro_batch = network, micro_batch
        self._skips_rollouts = objective.skips_rollouts and not distillation
        jit = partial(jit, compiler_options=network.compiler_options)
        everywhere = sharding(network.mesh, (), ())
        gradient = split(network.param_shardings)[0]
        layout = Totals._make([everywhere, gradient, everywhere, everywhere, everywhere])
        add = partial(
            add_bundle,
            network=network,
            distribution=distribution,
            objective=objective,
            is_stale=is_stale,
            distillation=distillation,
        )
        empty = partial(no_totals, has_teacher=bool(distillation))
        self.no_totals = jit(empty, out_shardings=layout)
        self.add_bundle = jit(add, out_shardings=layout, donate_argnums=0)
        self.prefill_shared = jit(partial(prefill_shared, network))
        self.add_shared = jit(
            partial(add_shared, network=network), out_shardings=layout, donate_argnums=0
        )
        if distillation:
            self._prefill_teacher = jit(partial(prefill_shared, distillation.network))

    def __call__(
        self,
        params: Params,
        frozen: Params | None,
        batch: Minibatch,
        first: bool = False,
        teacher_params: Params | None = None,
    ) -> Computed:
        """With LoRA, `params` are the adapters, and `frozen` is the base model.

        `first` says that `params` have not yet learnt from this step.
        """
        rows, start = batch.rows, batch.prompts.shared
        lengths = np.array(extent(rows.mask).sum(axis=1))
        if self._skips_rollouts:
            lengths *= np.reshape(rows.advantage, (len(lengths), -1)).any(axis=1)
        shared = None
        if len(start) and lengths.any():
            shared = self.prefill_shared(join(params, frozen), start)[0]
        teacher = None
        if teacher_params:
            cache = shared and self._prefill_teacher(teacher_params, start)[0]
            teacher = TeacherState(teacher_params, cache)

        totals = self.no_totals(params, rows, shared)
        for narrowed, bundle in plan_bundles(batch, lengths, self._network, self._micro_batch):
            totals = self.add_bundle(
                totals, params, frozen, shared, narrowed, bundle, first, teacher
            )
        if shared:
            totals = self.add_shared(totals, params, frozen, start)
        metrics = {name: float(x) for name, x in jax.device_get(totals.metrics).items()}
        trained = int(rows.mask[lengths > 0].sum())
        for name in metrics.keys() & GAPS:
            metrics[name] /= trained or np.nan
        metrics["clipped_tokens"] /= trained or 1
        metrics["trained_tokens"] = trained
        return Computed(metrics, totals.gradient, totals.logprobs, totals.projections)


def micro_batch_loss(
    micro_batch: MicroBatch,
    first: bool,
    objective: Objective,
    is_stale: bool,
    distillation: Distillation | None,
) -> Metrics:
    """Its part of the "loss", which is Σ weight · token loss, and of the other metrics."""
    rule, rows, logprobs = objective.rule(), micro_batch.rows, micro_batch.logprobs
    mask, old = jnp.asarray(rows.mask), rows.old_logprobs
    if rule.exact_ratio or is_stale:
        old = jnp.where(first, jax.lax.stop_gradient(logprobs), old)
    token_losses = partial(rule.token_losses, old, rows.advantage, mask, micro_batch.entropy)
    losses = token_losses(logprobs)
    if is_stale:
        losses *= truncated_importance(old, rows.sampled_logprobs, mask)
    # Under any surrogate, a token is clipped if it has an advantage and yet no gradient.
    slope = jax.grad(lambda x: token_losses(x).sum())(jax.lax.stop_gradient(logprobs))
    has_advantage = jnp.reshape(rows.advantage, (len(mask), -1)) != 0
    metrics = {
        "loss": (rows.weight * losses).sum(),
        "logprob_gap": jnp.where(mask, jnp.abs(logprobs - rows.sampled_logprobs), 0).sum(),
        "clipped_tokens": (mask & has_advantage & (slope == 0)).sum(),
    }
    if micro_batch.routes is not None and rows.routes is not None:
        metrics["routing_gap"] = (mask & (rows.routes != micro_batch.routes)).sum()
    if rows.reference_logprobs is not None:
        metrics["kl"] = (rows.weight * k3_divergence(logprobs, rows.reference_logprobs, mask)).sum()
        metrics["loss"] += objective.kl * metrics["kl"]
    if objective.entropy_coef and micro_batch.entropy is not None:
        metrics["loss"] -= (
            objective.entropy_coef * (rows.share[:, None] * micro_batch.entropy).sum()
        )
    if distillation and micro_batch.teacher_kl is not None:
        metrics["teacher_kl"] = (rows.share[:, None] * micro_batch.teacher_kl).sum()
        metrics["loss"] += distillation.weight * metrics["teacher_kl"]
    return metrics


def no_totals(
    params: Params, rows: Rows, shared: KVCache | None, *, has_teacher: bool = False
) -> Totals:
    names = ["loss", "logprob_gap", "clipped_tokens"] + ["teacher_kl"] * has_teacher
    names += ["kl"] * (rows.reference_logprobs is not None)
    names += ["routing_gap"] * (rows.routes is not None)
    arrays = (params, rows.weight, jnp.zeros((len(rows.weight), PROBE_SIZE)), shared)
    return Totals(dict.fromkeys(names, jnp.zeros(())), *_zeros(arrays))


def add_bundle(
    totals: Totals,
    params: Params,
    frozen: Params | None,
    shared: KVCache | None,
    rows: Rows,
    bundle: Bundle,
    first: bool,
    teacher: TeacherState | None = None,
    *,
    network: Network,
    distribution: TokenDistribution,
    objective: Objective,
    is_stale: bool = False,
    distillation: Distillation | None = None,
) -> Totals:
    """`totals` with the bundle's share added.

    Prompts go forwards once and backwards once. In between, the micro-batches add up the gradient
    for the weights and for the prompts' KV cache.
    """
    (prefixes, _), through_prompts = jax.vjp(
        lambda p, start: prefill(network, join(p, frozen), bundle.prompts, start, p["layers"]),
        params,
        shared,
    )
    score = partial(score_micro_batch, network, distribution, with_entropy=objective.needs_entropy)
    if distillation and teacher:
        teacher = distillation.after(bundle.prompts, teacher)
        score = partial(score, distillation=distillation, teacher=teacher)

    def loss(at: jax.Array, params: Params, prefixes: KVCache, probes: jax.Array) -> Any:
        weights = join(params, frozen)
        micro_batch = score(weights, prefixes, rows, bundle, at, params["layers"], probes)
        metrics = micro_batch_loss(micro_batch, first, objective, is_stale, distillation)
        return (metrics["loss"], micro_batch.accumulator), (metrics, micro_batch.logprobs)

    def accumulate(at: jax.Array, carry: tuple[Totals, KVCache]) -> tuple[Totals, KVCache]:
        totals, prefix_gradient = carry
        probes = jnp.zeros((*bundle.members.shape[1:], PROBE_SIZE))
        _, backward, (metrics, logprobs) = jax.vjp(
            partial(loss, at), params, prefixes, probes, has_aux=True
        )
        gradient, for_prefixes, projections = backward((1.0, totals.gradient["layers"]))
        totals = totals._replace(
            metrics={name: x + metrics.get(name, 0) for name, x in totals.metrics.items()},
            gradient=_added(totals.gradient, gradient),
            logprobs=written(totals.logprobs, bundle, at, logprobs),
            projections=written(
                totals.projections, bundle, at, jax.lax.collapse(projections, 0, 2)
            ),
        )
        return totals, jax.tree.map(jnp.add, prefix_gradient, for_prefixes)

    totals, prefix_gradient = jax.lax.fori_loop(
        0, bundle.used, accumulate, (totals, _zeros(prefixes))
    )
    prefix_gradient = optax.tree.cast_like(prefix_gradient, prefixes)
    gradient, for_shared = through_prompts((prefix_gradient, totals.gradient["layers"]))
    return totals._replace(
        gradient=_added(totals.gradient, gradient),
        shared_gradient=jax.tree.map(jnp.add, totals.shared_gradient, for_shared),
    )


def add_shared(
    totals: Totals, params: Params, frozen: Params | None, tokens: np.ndarray, *, network: Network
) -> Totals:
    """`totals` after one backward pass through the shared tokens, for all the bundles together."""
    (cache, _), backward = jax.vjp(
        lambda p: prefill_shared(network, join(p, frozen), tokens, p["layers"]), params
    )
    for_shared = optax.tree.cast_like(totals.shared_gradient, cache)
    (gradient,) = backward((for_shared, totals.gradient["layers"]))
    return totals._replace(gradient=_added(totals.gradient, gradient))


def _zeros(tree: Any) -> Any:
    return jax.tree.map(partial(jnp.zeros_like, dtype=jnp.float32), tree)


def _added(total: Params, new: Params) -> Params:
    """`new`'s layers came through the accumulator, and so hold the total already."""
    return jax.tree.map(jnp.add, total, new) | {"layers": new["layers"]}
