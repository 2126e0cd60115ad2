"""The loss of a batch of flat rollouts, and its gradient, a micro-batch at a time."""

from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from adaroll_jax.grpo.advantage import advantages
from adaroll_jax.grpo.groups import Groups
from adaroll_jax.grpo.logprobs import completion_logprobs
from adaroll_jax.grpo.objective import OBJECTIVES, WEIGHTINGS, k3_divergence
from adaroll_jax.grpo.settings import Objective
from adaroll_jax.model.attention import KeyValues
from adaroll_jax.model.lora import join
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import constrain
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import Prompts, prefill

Metrics = dict[str, jax.Array]


class Batch(NamedTuple):
    """Group sizes live in `group_id`'s values, and never in a shape."""

    prompts: Prompts  # B of them
    group_id: chex.Array  # [N]
    tokens: chex.Array  # [N, T]
    mask: chex.Array  # [N, T]
    logprobs: chex.Array  # [N, T], at which the tokens were sampled
    rewards: chex.Array  # [N]
    valid: chex.Array  # [N]; a rollout that is not valid plays no part


class _Rows(NamedTuple):
    """All that a micro-batch needs. Zeros make a row that adds nothing."""

    group_id: jax.Array
    tokens: jax.Array
    mask: jax.Array
    sampled: jax.Array
    advantage: jax.Array
    weight: jax.Array


def _weighted_rows(batch: Batch, objective: Objective) -> _Rows:
    prompts, *arrays = batch
    group_id, tokens, mask, sampled, rewards, valid = map(jnp.asarray, arrays)
    chex.assert_rank(tokens, 2)
    chex.assert_equal_shape([tokens, mask, sampled])
    chex.assert_shape([group_id, rewards, valid], tokens.shape[:1])
    groups = Groups(group_id, valid & ~jnp.isnan(rewards), len(prompts.last_token))
    mask &= groups.valid[:, None]
    return _Rows(
        group_id,
        jnp.where(mask, tokens, 0),
        mask,
        sampled,
        advantages(rewards, group_id, groups.num_groups, objective.advantage, groups.valid),
        OBJECTIVES[objective.name].average(mask, WEIGHTINGS[objective.weighting](groups)),
    )


def _micro_batches(rows: _Rows, size: int) -> _Rows:
    def divide(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, size, *x.shape[1:])

    return jax.tree.map(divide, rows)


def loss_and_gradient(
    params: Params,
    reference: Params | None,
    batch: Batch,
    frozen: Params | None = None,
    *,
    network: Network,
    distribution: TokenDistribution,
    objective: Objective,
    micro_batch: int,
) -> tuple[Metrics, Params]:
    """The metrics (`loss` among them) and the gradient. `reference` is needed only with KL.

    With LoRA, `params` and `reference` are the adapters, and `frozen` is the base model.
    Prompts go forwards once and backwards once. In between, the micro-batches add up the gradient
    for the weights and for the prompts' keys and values.
    """
    rows = _weighted_rows(batch, objective)
    total_tokens = jnp.maximum(rows.mask.sum(), 1)
    prefixes, through_prompts = jax.vjp(
        lambda p: prefill(network, join(p, frozen), batch.prompts), params
    )
    score = partial(completion_logprobs, network, distribution, prompts=batch.prompts)
    if objective.kl:
        assert reference is not None, "the KL term needs reference weights"
        reference = join(reference, frozen)
        reference_prefixes = prefill(network, reference, batch.prompts)
        score_reference = partial(score, reference, prefixes=reference_prefixes)

    def part(params: Params, prefixes: KeyValues, rows: _Rows) -> tuple[jax.Array, Metrics]:
        logprobs = score(
            join(params, frozen), prefixes=prefixes, group_id=rows.group_id, tokens=rows.tokens
        )
        losses = OBJECTIVES[objective.name].token_losses(
            logprobs, rows.sampled, rows.advantage, rows.mask
        )
        gap = jnp.where(rows.mask, jnp.abs(logprobs - rows.sampled), 0)
        metrics = {"loss": (rows.weight * losses).sum(), "logprob_gap": gap.sum() / total_tokens}
        if objective.kl:
            anchor = score_reference(group_id=rows.group_id, tokens=rows.tokens)
            metrics["kl"] = (rows.weight * k3_divergence(logprobs, anchor, rows.mask)).sum()
            metrics["loss"] += objective.kl * metrics["kl"]
        return metrics["loss"], metrics

    def accumulate(total: Any, rows: _Rows) -> tuple[Any, Metrics]:
        rows = constrain(network.mesh, rows, ["rows"])
        gradients, metrics = jax.grad(part, argnums=(0, 1), has_aux=True)(params, prefixes, rows)
        return jax.tree.map(jnp.add, total, gradients), metrics

    zeros = jax.tree.map(partial(jnp.zeros_like, dtype=jnp.float32), (params, prefixes))
    (gradient, prefix_gradient), metrics = jax.lax.scan(
        accumulate, zeros, _micro_batches(rows, min(micro_batch, len(rows.mask)))
    )
    (rest,) = through_prompts(jax.tree.map(lambda x: x.astype(network.dtype), prefix_gradient))
    return jax.tree.map(jnp.sum, metrics), jax.tree.map(jnp.add, gradient, rest)
