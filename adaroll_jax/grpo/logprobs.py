"""Log-probabilities of sequences that share their prompts."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adaroll_jax.grpo.experience import Rows, extent
from adaroll_jax.grpo.packing import Bundle
from adaroll_jax.grpo.teacher import Distillation, TeacherState
from adaroll_jax.model.attention import Context
from adaroll_jax.model.kv_cache import KVCache
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import constrain
from adaroll_jax.sampling.distribution import TokenDistribution

# Logits alive at once on a device: 128 MB of float32, some hundreds of tokens for a real model.
CHUNK_LOGITS = 2**25
# Or, where a device's memory is known, this share of it. Logits that fit are computed only once.
LOGITS_SHARE = 1 / 28

# Log-probabilities, and perhaps entropies and the KL from a teacher.
Scores = tuple[jax.Array, jax.Array | None, jax.Array | None]


class MicroBatch(NamedTuple):
    """Some of a bundle's sequences, and what one pass over them gave. Each array is [M, T]."""

    rows: Rows
    logprobs: jax.Array
    entropy: jax.Array | None
    teacher_kl: jax.Array | None
    routes: jax.Array | None
    accumulator: Params | None


def score_micro_batch(
    network: Network,
    distribution: TokenDistribution,
    params: Params,
    prefixes: KVCache,
    rows: Rows,
    bundle: Bundle,
    at: jax.Array,
    accumulator: Params | None = None,
    probes: jax.Array | None = None,
    *,
    with_entropy: bool = False,
    distillation: Distillation | None = None,
    teacher: TeacherState | None = None,
) -> MicroBatch:
    """The bundle's micro-batch `at`: R packed rows, each of up to C sequences end to end.

    `prefixes` comes from `prefill`, and the gradient flows back into it through the gather.
    `probes` [R, C, D] has the network's probe for each sequence. The `teacher` has prefixes too.
    """
    members, prompt = jnp.asarray(bundle.members)[at], jnp.asarray(bundle.prompt)[at]  # [R, C], [R]
    taken = jax.tree.map(lambda x: x[members.ravel()], rows)
    taken = taken._replace(mask=taken.mask & (members.reshape(-1, 1) >= 0))
    tokens, is_read = (x.reshape(*members.shape, -1) for x in (taken.tokens, extent(taken.mask)))
    height, _, width = tokens.shape
    row, position = jnp.arange(height)[:, None, None], jnp.arange(width)
    lengths = is_read.sum(axis=2)
    offset = (lengths.cumsum(axis=1) - lengths)[..., None] + position  # [R, C, T], in its row

    def packed(x: jax.Array) -> jax.Array:
        empty = jnp.zeros((height, width), jnp.int32)
        filled = empty.at[row, jnp.where(is_read, offset, width)].set(x, mode="drop")
        return constrain(network.mesh, filled, ["rows"])

    def unpacked(x: jax.Array) -> jax.Array:
        own = x[row, jnp.where(is_read, offset, 0)].reshape(-1, width)
        return jnp.where(taken.mask, own, 0)

    targets, offsets = packed(tokens), packed(position)
    first = jnp.asarray(bundle.prompts.last_token)[prompt, None]
    inputs = jnp.where(offsets == 0, first, jnp.roll(targets, 1, axis=1))
    before = Context(prefixes, jnp.asarray(bundle.prompts.context_length)[prompt], prompt)
    if probes is not None:
        is_own = (offset[..., :1] <= position) & (position < lengths.cumsum(axis=1)[..., None])
        probes = jnp.where(is_own[..., None], probes[:, :, None], 0).sum(axis=1)
    layout = {"lengths": lengths[:, 0]} if members.shape[1] == 1 else {"offsets": offsets}
    hidden, _, accumulator, routes = network.bind(params)(
        inputs, before, accumulator=accumulator, probe=probes, **layout
    )
    states = [hidden]
    if distillation and teacher:
        frozen = distillation.network.bind(teacher.params)
        states.append(frozen(inputs, before._replace(stored=teacher.cache), **layout).hidden)

    def score(states: list[jax.Array], tokens: jax.Array) -> Scores:
        logits, teacher_kl = _logits(network, params, states[0]), None
        if distillation and teacher:
            wanted = _logits(distillation.network, teacher.params, states[1])
            teacher_kl = distillation.divergence(logits, wanted, distribution.temperature)
        entropy = distribution.entropy(logits) if with_entropy else None
        return distribution.log_prob(logits, tokens), entropy, teacher_kl

    scores = _in_chunks(network, score, states, targets)
    logprobs, entropy, teacher_kl, routes = jax.tree.map(unpacked, (*scores, routes))
    return MicroBatch(taken, logprobs, entropy, teacher_kl, routes, accumulator)


def written(table: jax.Array, bundle: Bundle, at: jax.Array, values: jax.Array) -> jax.Array:
    """The minibatch's `table` [N, ...], with the `values` of a micro-batch in their rows."""
    entries = table.at[jnp.asarray(bundle.members)[at].ravel(), : values.shape[1]]
    return entries.set(values, mode="drop", wrap_negative_indices=False)


def _logits(network: Network, params: Params, hidden: jax.Array) -> jax.Array:
    if not network.on_cpu:
        return network.bind(params).logits(hidden)
    # One matrix behind a barrier, or XLA copies its gradient to transpose it.
    logits = network.bind(params).logits(hidden.reshape(-1, hidden.shape[-1]))
    return jax.lax.optimization_barrier(logits).reshape(*hidden.shape[:-1], -1)


def _in_chunks(
    network: Network,
    score: Callable[[list[jax.Array], jax.Array], Scores],
    states: list[jax.Array],
    tokens: jax.Array,
) -> Scores:
    """Chunks are runs of positions, which keeps each device's rows where they are."""
    rows, length = tokens.shape
    logits = rows * length * network.shape.vocab_size
    at_once = max(CHUNK_LOGITS, (network.memory or 0) * LOGITS_SHARE / 4 / len(states))
    chunks = min(math.ceil(logits / (at_once * network.mesh.size)), length)
    if chunks == 1:
        return score(states, tokens)

    def chunked(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % chunks)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    # The backward pass computes each chunk's logits again, so no [N, T, vocab] array is kept.
    parts = jax.tree.map(chunked, (states, tokens))
    scores = jax.lax.map(jax.checkpoint(lambda part: score(*part)), parts)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, -1)[:, :length], scores)
