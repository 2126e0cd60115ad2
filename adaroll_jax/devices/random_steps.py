"""Steps on random weights and prompts, with answers of given lengths. Nothing is downloaded."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.grpo.experience import Experience
from adaroll_jax.grpo.settings import Objective, Optimizer
from adaroll_jax.grpo.update import Update
from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.model.settings import Mesh, Model
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.engine import Request
from adaroll_jax.sampling.prompts import PromptSet
from adaroll_jax.sampling.scheduler import schedule
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.sampling.slots.engine import SlotEngine
from adaroll_jax.sampling.slots.programs import Programs
from adaroll_solver import Tally

GROUP_SIZE = 8


def uneven_lengths(median: float, most: int) -> np.ndarray:
    """Log-normal: a tenth are under 0.4 of the median, and a tenth over 2.5 times it."""
    drawn = np.random.default_rng(0).lognormal(np.log(median), 0.7, 10_000)
    return drawn.clip(1, most).astype(int)


def random_steps(
    shape: Architecture,
    model: Model,
    sampling: Sampling,
    lengths: np.ndarray,
    *,
    questions: int,
    micro_batch: int | None,
    seeds: list[int],
) -> Iterator[dict[str, Any]]:
    """A step for each seed, which draws its prompts and lengths. No micro-batch, no update."""
    network = Network(shape, model, make_mesh(Mesh()))
    distribution = TokenDistribution(shape.vocab_size)
    engine = SlotEngine(Programs(network, distribution, (-1,), sampling))
    update = Update(network, distribution, Objective(), Optimizer(micro_batch=micro_batch or 1))
    learner = update.init(network.random_params(0))
    layers, logits = shape.weights_multiplied
    replicas = network.decoding_mesh.shape["data"]

    for seed in seeds:
        rng = np.random.default_rng(seed)
        sizes = rng.choice(uneven_lengths(90, 512), questions)
        ids = [rng.integers(shape.vocab_size, size=int(size)).tolist() for size in sizes]
        prompts, tally = PromptSet(ids, 512), Tally(questions)
        tally.open(np.arange(questions), GROUP_SIZE)
        limits = rng.choice(lengths, (questions, GROUP_SIZE))
        key = jax.random.key(seed)
        request = Request(learner.weights, prompts, key, tally, questions, limits.item)
        rollouts = schedule(engine, request, lambda tally, count: tally.fill(GROUP_SIZE, count))
        timed = Stopwatch()
        if micro_batch:
            rows = (rollouts.group_id, rollouts.tokens, rollouts.mask, rollouts.logprobs)
            padded = prompts.padded(tally.questions, questions)
            advantages = rollouts.number % 2 - 0.5
            experience = Experience(padded, *rows, advantages, np.ones_like(advantages))
            with timed("update"):
                learner, _ = update.learn(learner, experience)

        tokens, length = int(rollouts.length.sum()), rollouts.length
        cached = (sizes[rollouts.group_id] * length + length**2 / 2).sum()
        cached *= 2 * shape.layers * shape.kv_heads * shape.head_size
        # The least that decoding can read: each replica's weights once for a full pool, and
        # each rollout's own cache.
        read = (layers + logits) * replicas * tokens / sampling.slots + cached
        yield {
            **rollouts.seconds,
            **timed.seconds,
            "tokens": tokens,
            "occupancy": tokens / rollouts.slot_steps,
            "decode_bytes": read * network.dtype.itemsize,
            "update_operations": 6 * (int(sizes.sum()) * layers + tokens * (layers + logits)),
        }
