"""The slots on the device, and the fixed-shape programs that fill and advance them.

Shapes: S slots, T new tokens at most.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adaroll_jax.model.attention import Context, KeyValues
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import KEY_VALUE_AXES, sharding
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import Prompts


class Pool(NamedTuple):
    cache: KeyValues  # a row for each slot, of its own T tokens; its prompt's are shared
    tokens: jax.Array  # [S, T]; stale beyond `length`, as `cache` and `logprobs` are
    logprobs: jax.Array  # [S, T]
    length: jax.Array  # [S]
    running: jax.Array  # [S]
    question: jax.Array  # [S], its place in the batch
    next_input: jax.Array  # [S]
    key: jax.Array  # [S], the rollout's random key


def empty_pool(network: Network, slots: int, max_new_tokens: int) -> Pool:
    shape = network.shape
    cache = jnp.zeros(
        (shape.layers, slots, shape.kv_heads, max_new_tokens, shape.head_size), network.dtype
    )
    zeros = jnp.zeros(slots, jnp.int32)
    return Pool(
        cache=KeyValues(cache.swapaxes(3, 4), cache),
        tokens=jnp.zeros((slots, max_new_tokens), jnp.int32),
        logprobs=jnp.zeros((slots, max_new_tokens), jnp.float32),
        length=zeros,
        running=zeros.astype(bool),
        question=zeros,
        next_input=zeros,
        key=jax.vmap(jax.random.key)(zeros),
    )


def pool_shardings(mesh: jax.sharding.Mesh, pool: Pool) -> Pool:
    """The cache is divided. The rest is small and read by the host, so it is replicated."""
    replicated = jax.tree.map(lambda _: sharding(mesh, (), ()), pool)
    cache = jax.tree.map(lambda x: sharding(mesh, x.shape, KEY_VALUE_AXES), pool.cache)
    return replicated._replace(cache=cache)


def admit(
    pool: Pool, prompts: Prompts, key: jax.Array, question: jax.Array, rollout: jax.Array
) -> Pool:
    """Starts rollout number `rollout[s]` of `question[s]` in each slot where that is not −1."""
    new = question >= 0
    keys = jax.vmap(lambda q, r: jax.random.fold_in(jax.random.fold_in(key, q), r))
    return pool._replace(
        length=jnp.where(new, 0, pool.length),
        running=new | pool.running,
        question=jnp.where(new, question, pool.question),
        next_input=jnp.where(new, prompts.last_token[question], pool.next_input),
        key=jnp.where(new, keys(question, rollout), pool.key),
    )


def decode(
    pool: Pool,
    params: Params,
    prompts: Prompts,
    prefixes: KeyValues,
    *,
    network: Network,
    distribution: TokenDistribution,
    stop_ids: tuple[int, ...],
    steps: int,
) -> Pool:
    """Advances the running slots by `steps` tokens, or until all of them have finished."""
    compute_params = jax.tree.map(lambda x: x.astype(network.dtype), params)  # once, not a token
    slots, max_new_tokens = pool.tokens.shape
    slot = jnp.arange(slots)

    def advance(carry: tuple[int, Pool]) -> tuple[int, Pool]:
        done, pool = carry
        model = network.bind(compute_params)
        prompt = Context(prefixes, prompts.prefix_length[pool.question], pool.question)
        hidden, new = model(pool.next_input[:, None], [prompt, Context(pool.cache, pool.length)])
        keys = jax.vmap(jax.random.fold_in)(pool.key, pool.length)
        token, logprob = distribution.sample(model.logits(hidden[:, 0]), keys)

        at = jnp.where(pool.running, pool.length, max_new_tokens)  # an idle slot's write is dropped
        cache = KeyValues(
            pool.cache.keys.at[:, slot, :, :, at].set(new.keys[:, slot, :, :, 0], mode="drop"),
            pool.cache.values.at[:, slot, :, at].set(new.values[:, slot, :, 0], mode="drop"),
        )
        length = pool.length + pool.running
        return done + 1, pool._replace(
            cache=cache,
            tokens=pool.tokens.at[slot, at].set(token, mode="drop"),
            logprobs=pool.logprobs.at[slot, at].set(logprob, mode="drop"),
            length=length,
            running=pool.running
            & ~jnp.isin(token, jnp.array(stop_ids))
            & (length < max_new_tokens),
            next_input=token,
        )

    def unfinished(carry: tuple[int, Pool]) -> jax.Array:
        done, pool = carry
        return pool.running.any() & (done < steps)

    return jax.lax.while_loop(unfinished, advance, (0, pool))[1]
