"""Supervised steps that give a random model some successes to learn from."""

from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
import optax

from adaroll_jax.grpo.logprobs import completion_logprobs
from adaroll_jax.model.network import Params
from adaroll_jax.model.sharding import weight_shardings
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import Prompts, pad_rows, prefill
from adaroll_jax.tasks.task import Task
from adaroll_jax.training.base_model import BaseModel
from adaroll_jax.training.randomness import Stream, batch_at
from adaroll_jax.training.settings import WarmStart


def warm_start(
    model: BaseModel,
    params: Params,
    task: Task,
    settings: WarmStart,
    seed: int,
    steps: Iterable[int],
) -> Params:
    """Minimises the cross-entropy of `task`'s answers over `steps`, which count from 1."""
    network, size = model.network, settings.batch_size
    distribution = TokenDistribution(model.tokenizer.vocab_size)
    replies = model.tokenizer.encode_replies([question.answer for question in task.questions])
    longest_prompt, longest_reply = max(map(len, task.prompts)), max(map(len, replies))
    ramp = optax.linear_schedule(0, settings.learning_rate, max(settings.steps // 10, 1))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(ramp, b2=0.98))
    layout = weight_shardings(network.mesh, (params, jax.eval_shape(optimizer.init, params)))

    def loss(params: Params, prompts: Prompts, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        prefixes = prefill(network, params, prompts)
        logprobs = completion_logprobs(
            network, distribution, params, prompts, prefixes, jnp.arange(size), tokens
        )
        return -logprobs.mean(where=jnp.arange(longest_reply) < lengths[:, None])

    @partial(jax.jit, out_shardings=layout, donate_argnums=(0, 1))
    def learn(
        params: Params, moments: optax.OptState, *batch: object
    ) -> tuple[Params, optax.OptState]:
        updates, moments = optimizer.update(jax.grad(loss)(params, *batch), moments, params)
        return optax.apply_updates(params, updates), moments

    moments = jax.jit(optimizer.init, out_shardings=layout[1])(params)
    for step in steps:
        places = batch_at(seed, Stream.WARM_START, step, size, len(task))
        prompts = Prompts.pad(task.select(places).prompts, size, longest_prompt)
        targets = pad_rows([replies[i] for i in places], size, longest_reply)
        params, moments = jax.block_until_ready(learn(params, moments, prompts, *targets))
    return params
