"""The loss of one bundle (a few prompts with all their rollouts), and its gradient."""

from functools import partial
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from adaroll_jax.grpo.experience import Experience
from adaroll_jax.grpo.logprobs import packed_logprobs
from adaroll_jax.grpo.objective import k3_divergence, truncated_importance
from adaroll_jax.grpo.packing import Bundle
from adaroll_jax.grpo.settings import Objective
from adaroll_jax.model.lora import join
from adaroll_jax.model.memory import Memory
from adaroll_jax.model.network import Network, Params
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import prefill, prefill_shared

Metrics = dict[str, jax.Array]


class Weighted(NamedTuple):
    """All that the loss needs of a rollout. It can be computed apart from the others."""

    tokens: chex.Array  # [N, T]
    mask: chex.Array  # [N, T]
    anchor: chex.Array  # [N, T], the log-probabilities that the clipped ratio divides by
    sampled: chex.Array  # [N, T], those at which the tokens were drawn
    weight: chex.Array  # [N, T]
    advantage: chex.Array  # [N]
    routes: chex.Array | None  # [N, T], the sampler's

    def narrowed(self, width: int) -> Self:
        return jax.tree.map(lambda x: x[:, :width] if x.ndim > 1 else x, self)


def weigh(experience: Experience, anchor: chex.Array, objective: Objective) -> Weighted:
    """Gives each token its weight in the loss, which takes the whole batch to know."""
    _, group_id, tokens, mask, sampled, advantages, weights, _, routes = jax.tree.map(
        jnp.asarray, experience
    )
    chex.assert_rank(tokens, 2)
    chex.assert_equal_shape([tokens, mask, anchor])
    chex.assert_shape([group_id, advantages, weights], tokens.shape[:1])
    mask &= weights[:, None] > 0
    weight = objective.rule().average(mask, weights)
    tokens = jnp.where(extent(mask), tokens, 0)
    return Weighted(tokens, mask, anchor, sampled, weight, advantages, routes)


def extent(mask: chex.Array) -> chex.Array:
    """[N, T]: every token up to the last one of `mask`, all of which the model has to read."""
    positions = np.arange(1, mask.shape[-1] + 1)
    return positions <= (mask * positions).max(axis=-1, keepdims=True)


class Totals(NamedTuple):
    """What the bundles of a batch have added up so far."""

    metrics: Metrics  # sums over rollouts
    gradient: Params  # of the one named "loss"
    logprobs: jax.Array  # [N, T], as this pass computed them
    shared_gradient: Memory | None  # for `Shared.policy`; `add_shared` takes it to the weights


class Shared(NamedTuple):
    """The memory of the tokens that all prompts start with. None if there are none."""

    policy: Memory | None = None
    reference: Memory | None = None


def compute_shared(
    params: Params,
    reference: Params | None,
    frozen: Params | None,
    tokens: np.ndarray,
    *,
    network: Network,
) -> Shared:
    def of(weights: Params) -> Memory:
        return prefill_shared(network, join(weights, frozen), tokens)[0]

    return Shared(of(params), None if reference is None else of(reference))


def no_totals(params: Params, batch: Weighted, shared: Shared, objective: Objective) -> Totals:
    names = ["loss", "logprob_gap", "clipped_tokens"] + ["kl"] * (objective.kl > 0)
    names += ["routing_gap"] * (batch.routes is not None)
    zeros = _zeros((params, batch.anchor, shared.policy))
    return Totals(dict.fromkeys(names, jnp.zeros(())), *zeros)


def add_bundle(
    totals: Totals,
    params: Params,
    reference: Params | None,
    frozen: Params | None,
    shared: Shared,
    batch: Weighted,
    bundle: Bundle,
    first: bool,
    *,
    network: Network,
    distribution: TokenDistribution,
    objective: Objective,
    is_stale: bool = False,
) -> Totals:
    """`totals` with the bundle's share added. `reference` is needed only with KL.

    `first` says that `params` have not yet learnt from this batch.
    With LoRA, `params` and `reference` are the adapters, and `frozen` is the base model.
    Prompts go forwards once and backwards once. In between, the micro-batches add up the gradient
    for the weights and for the prompts' memory.
    """
    score = partial(packed_logprobs, network, distribution, bundle.prompts)
    (prefixes, _), through_prompts = jax.vjp(
        lambda p, start: prefill(network, join(p, frozen), bundle.prompts, start, p["layers"]),
        params,
        shared.policy,
    )
    if objective.kl:
        assert reference is not None, "the KL term needs reference weights"
        reference = join(reference, frozen)
        reference_prefixes, _ = prefill(network, reference, bundle.prompts, shared.reference)
        score_reference = partial(score, reference, reference_prefixes)

    def micro_batch_loss(at: jax.Array, params: Params, prefixes: Memory) -> tuple[Any, Any]:
        members, prompt = jnp.asarray(bundle.members)[at], jnp.asarray(bundle.prompt)[at]
        rollouts = jax.tree.map(lambda x: x[members.ravel()], batch)
        mask = rollouts.mask & (members.reshape(-1, 1) >= 0)
        shape = (*members.shape, -1)
        rows = (prompt, rollouts.tokens.reshape(shape), extent(mask).reshape(shape))
        logprobs, accumulator, routes = score(
            join(params, frozen), prefixes, *rows, params["layers"]
        )
        logprobs = logprobs.reshape(mask.shape)
        rule, old = objective.rule(), rollouts.anchor
        if rule.exact_ratio or is_stale:
            old = jnp.where(first, jax.lax.stop_gradient(logprobs), old)
        advantage = jnp.where(mask.any(axis=1), rollouts.advantage, 0)
        losses = rule.token_losses(logprobs, old, advantage, mask)
        if is_stale:
            losses *= truncated_importance(old, rollouts.sampled, mask)
        clipped = rule.clipped(*jax.lax.stop_gradient((logprobs, old)), advantage, mask)
        gap = jnp.where(mask, jnp.abs(logprobs - rollouts.sampled), 0)
        metrics = {"loss": (rollouts.weight * losses).sum(), "logprob_gap": gap.sum()}
        metrics["clipped_tokens"] = clipped.sum()
        if routes is not None and rollouts.routes is not None:
            metrics["routing_gap"] = (
                mask & (rollouts.routes != jnp.reshape(routes, mask.shape))
            ).sum()
        if objective.kl:
            at_start = score_reference(*rows)[0].reshape(mask.shape)
            metrics["kl"] = (rollouts.weight * k3_divergence(logprobs, at_start, mask)).sum()
            metrics["loss"] += objective.kl * metrics["kl"]
        return (metrics["loss"], accumulator), (metrics, logprobs)

    def accumulate(at: jax.Array, carry: tuple[Totals, Memory]) -> tuple[Totals, Memory]:
        totals, prefix_gradient = carry
        _, backward, (metrics, logprobs) = jax.vjp(
            partial(micro_batch_loss, at), params, prefixes, has_aux=True
        )
        gradient, for_prefixes = backward((1.0, totals.gradient["layers"]))
        members = jnp.asarray(bundle.members)[at].ravel()
        entries = totals.logprobs.at[members, : logprobs.shape[1]]
        totals = totals._replace(
            metrics=jax.tree.map(jnp.add, totals.metrics, metrics),
            gradient=_added(totals.gradient, gradient),
            logprobs=entries.set(logprobs, mode="drop", wrap_negative_indices=False),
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
    (memory, _), backward = jax.vjp(
        lambda p: prefill_shared(network, join(p, frozen), tokens, p["layers"]), params
    )
    for_shared = optax.tree.cast_like(totals.shared_gradient, memory)
    (gradient,) = backward((for_shared, totals.gradient["layers"]))
    return totals._replace(gradient=_added(totals.gradient, gradient))


def _zeros(tree: Any) -> Any:
    return jax.tree.map(partial(jnp.zeros_like, dtype=jnp.float32), tree)


def _added(total: Params, new: Params) -> Params:
    """`new`'s layers came through the accumulator, and so hold the total already."""
    return jax.tree.map(jnp.add, total, new) | {"layers": new["layers"]}
