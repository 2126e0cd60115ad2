"""Log-probabilities of completions that share their prompts."""

import math

import chex
import jax
import jax.numpy as jnp

from adaroll_jax.model.attention import Context
from adaroll_jax.model.memory import Memory
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import constrain
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import Prompts

# Logits alive at once on a device: 128 MB of float32, some hundreds of tokens for a real model.
CHUNK_LOGITS = 2**25
# Or, where a device's memory is known, this share of it. Logits that fit are computed only once.
LOGITS_SHARE = 1 / 28


def packed_logprobs(
    network: Network,
    distribution: TokenDistribution,
    prompts: Prompts,
    params: Params,
    prefixes: Memory,
    prompt: jax.Array,
    tokens: jax.Array,
    mask: jax.Array,
    accumulator: Params | None = None,
) -> tuple[jax.Array, Params | None, jax.Array | None]:
    """[R, C, T] for `tokens` [R, C, T]: R rows of C completions, each row after its `prompt` [R].

    It also gives the accumulator, and the tokens' routes.
    A row's completions are computed end to end, so their lengths must sum to T at most.
    `prefixes` comes from `prefill`, and the gradient flows back into it through the gather.
    """
    chex.assert_rank(tokens, 3)
    chex.assert_shape(prompt, tokens.shape[:1])
    rows, _, width = tokens.shape
    row, position, lengths = jnp.arange(rows)[:, None, None], jnp.arange(width), mask.sum(axis=2)
    offset = (lengths.cumsum(axis=1) - lengths)[..., None] + position  # [R, C, T], in its row

    def packed(x: jax.Array) -> jax.Array:
        empty = jnp.zeros((rows, width), jnp.int32)
        filled = empty.at[row, jnp.where(mask, offset, width)].set(x, mode="drop")
        return constrain(network.mesh, filled, ["rows"])

    targets, offsets = packed(tokens), packed(position)
    first = jnp.asarray(prompts.last_token)[prompt, None]
    inputs = jnp.where(offsets == 0, first, jnp.roll(targets, 1, axis=1))
    before = Context(prefixes, jnp.asarray(prompts.context_length)[prompt], prompt)
    hidden, _, accumulator, routes = network.bind(params)(inputs, before, offsets, accumulator)
    scores = _scores(network, distribution, params, hidden, targets)
    scores, routes = jax.tree.map(
        lambda x: jnp.where(mask, x[row, jnp.where(mask, offset, 0)], 0), (scores, routes)
    )
    return scores, accumulator, routes


def _scores(
    network: Network,
    distribution: TokenDistribution,
    params: Params,
    hidden: jax.Array,
    tokens: jax.Array,
) -> jax.Array:
    rows, length, size = hidden.shape

    def score(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        hidden, tokens = chunk
        if not network.on_cpu:
            return distribution.log_prob(network.bind(params).logits(hidden), tokens)
        # As one matrix behind a barrier, or XLA copies the logits' gradient to transpose it.
        logits = jax.lax.optimization_barrier(network.bind(params).logits(hidden.reshape(-1, size)))
        return distribution.log_prob(logits.reshape(*tokens.shape, -1), tokens)

    # Chunks are runs of positions, which keeps each device's rows where they are.
    logits = rows * length * network.shape.vocab_size
    at_once = max(CHUNK_LOGITS, (network.memory or 0) * LOGITS_SHARE / 4)
    chunks = min(math.ceil(logits / (at_once * network.mesh.size)), length)
    if chunks == 1:
        return score((hidden, tokens))

    def chunked(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % chunks)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    # The backward pass computes each chunk's logits again, so no [N, T, vocab] array is kept.
    scores = jax.lax.map(jax.checkpoint(score), (chunked(hidden), chunked(tokens)))
    return scores.swapaxes(0, 1).reshape(rows, -1)[:, :length]
