"""Supervised steps that give a random model some successes to learn from."""

import logging
from collections import deque
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adaroll_jax.base.progress import Progress
from adaroll_jax.base.randomness import Stream
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.config.settings import WarmStart
from adaroll_jax.data.task import Task
from adaroll_jax.grpo.logprobs import packed_logprobs
from adaroll_jax.model import lora
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Params
from adaroll_jax.model.sharding import weight_shardings
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import Prompts, pad_rows, prefill
from adaroll_solver.allocation.protocol import batch_at

logger = logging.getLogger(__name__)

RANDOM_RATE = 3e-3  # which would wipe out what a pretrained model knows
PRETRAINED_RATE, LORA_RATE = 2e-5, 2e-4
RAMP_STEPS = 40
ACCURACY_WINDOW = 10  # steps


def warm_start(
    model: BaseModel, task: Task, settings: WarmStart, seed: int, progress: Progress, reuse: Reuse
) -> Params:
    """The model's weights, after minimising the cross-entropy of the answers that `task` has."""
    task = task.select(i for i, question in enumerate(task.questions) if question.answer)
    if not task:
        logger.warning("The warm start is left out, since no row has an answer to learn.")
        return model.load_params()
    learn = partial(_learn, model, task, settings, seed, progress)
    if model.folder:
        return learn()
    # Most of a run of "tiny" is its warm start, so a comparison's arms share a seed's.
    answers = tuple(question.answer for question in task.questions)
    key = (model.network, task.fingerprint(), answers, settings, seed)
    return jax.tree.map(jnp.copy, reuse.latest("warm start", key, learn))  # a run consumes its own


def _learn(
    model: BaseModel, task: Task, settings: WarmStart, seed: int, progress: Progress
) -> Params:
    network, size = model.network, settings.batch_size
    distribution = TokenDistribution(model.tokenizer.vocab_size)
    replies = model.tokenizer.encode_replies([question.answer for question in task.questions])
    longest_prompt, longest_reply = max(map(len, task.prompts)), max(map(len, replies))
    if (peak := settings.learning_rate) is None:
        peak = (LORA_RATE if network.lora else PRETRAINED_RATE) if model.folder else RANDOM_RATE
    rate = optax.linear_schedule(peak / RAMP_STEPS, peak, RAMP_STEPS)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate, b2=0.98))
    params, frozen = lora.split(model.load_params())
    layout = weight_shardings(network.mesh, (params, jax.eval_shape(optimizer.init, params)))

    def loss(
        learned: Params,
        frozen: Params | None,
        prompts: Prompts,
        tokens: jax.Array,
        lengths: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Also the mean chance of sampling a whole answer."""
        params = lora.join(learned, frozen)
        prefixes, _ = prefill(network, params, prompts)
        mask = jnp.arange(longest_reply) < lengths[:, None]
        rows = (jnp.arange(size), tokens[:, None], mask[:, None])
        logprobs = packed_logprobs(network, distribution, prompts, params, prefixes, *rows)[0][:, 0]
        return -logprobs.mean(where=mask), jnp.exp(logprobs.sum(axis=1, where=mask)).mean()

    @partial(
        jax.jit,
        out_shardings=(*layout, None),
        donate_argnums=(0, 1),
        compiler_options=network.compiler_options,
    )
    def learn(
        params: Params, moments: optax.OptState, *batch: Any
    ) -> tuple[Params, optax.OptState, jax.Array]:
        gradient, accuracy = jax.grad(loss, has_aux=True)(params, *batch)
        updates, moments = optimizer.update(gradient, moments, params)
        return optax.apply_updates(params, updates), moments, accuracy

    moments = jax.jit(optimizer.init, out_shardings=layout[1])(params)
    recent: deque[float] = deque(maxlen=ACCURACY_WINDOW)
    for step in progress.track("Warm start", range(1, settings.steps + 1)):
        indices = batch_at(seed, Stream.WARM_START, step, size, len(task))
        prompts = Prompts.pad(task.select(indices).prompts, size, longest_prompt)
        targets = pad_rows([replies[i] for i in indices], size, longest_reply)
        params, moments, accuracy = learn(params, moments, frozen, prompts, *targets)
        recent.append(float(accuracy))
        if sum(recent) / ACCURACY_WINDOW >= settings.until_accuracy:
            break
    progress.say(f"Warm start: {step} steps, training accuracy {sum(recent) / len(recent):.2f}")
    return lora.join(params, frozen)
