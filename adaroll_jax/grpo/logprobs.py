"""Log-probabilities of completions that share their prompts."""

import math

import chex
import jax
import jax.numpy as jnp

from adaroll_jax.model.attention import Context, KeyValues
from adaroll_jax.model.network import Network, Params
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import Prompts

# Logits alive at once on a device: 128 MB of float32, some hundreds of tokens for a real model.
CHUNK_LOGITS = 2**25


def completion_logprobs(
    network: Network,
    distribution: TokenDistribution,
    params: Params,
    prompts: Prompts,
    prefixes: KeyValues,
    group_id: jax.Array,
    tokens: jax.Array,
) -> jax.Array:
    """[N, T] for `tokens` [N, T], each row following the prompt `group_id` [N].

    `prefixes` comes from `prefill`, and the gradient flows back into it through the gather.
    """
    chex.assert_rank(tokens, 2)
    chex.assert_shape(group_id, tokens.shape[:1])
    rows, length = tokens.shape
    inputs = jnp.concatenate([prompts.last_token[group_id, None], tokens[:, :-1]], axis=1)
    prompt = Context(prefixes, prompts.prefix_length[group_id], group_id)
    hidden, _ = network.bind(params)(inputs, [prompt])

    def score(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        hidden, tokens = chunk
        return distribution.log_prob(network.bind(params).logits(hidden), tokens)

    # Chunks are runs of positions, which keeps each device's rows where they are.
    logits = rows * length * network.shape.vocab_size
    chunks = min(math.ceil(logits / (CHUNK_LOGITS * network.mesh.size)), length)
    if chunks == 1:
        return score((hidden, tokens))

    def chunked(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % chunks)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    # The backward pass computes each chunk's logits again, so no [N, T, vocab] array is kept.
    scores = jax.lax.map(jax.checkpoint(score), (chunked(hidden), chunked(tokens)))
    return scores.swapaxes(0, 1).reshape(rows, -1)[:, :length]
