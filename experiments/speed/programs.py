"""Counts the programs that a preset would compile for an H100, and what its attention would read.

python -m experiments.speed.programs qwen2.5-1.5b-math --steps 100

The engine's and the update's planning are the real ones. Each program is only traced, and the
host plays the slots. Prompts and replies have log-normal lengths, and replies grow over the run.
"""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adaroll_jax import Config, Mesh, load_config
from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.devices.benchmark import uneven_lengths
from adaroll_jax.devices.made_up import experience_of, run_jobs
from adaroll_jax.grpo.experience import Shapes
from adaroll_jax.grpo.update import Update
from adaroll_jax.model.base_model import shapes_of
from adaroll_jax.model.kernels import TILE
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.engine import Job
from adaroll_jax.sampling.prompts import PromptShape
from adaroll_jax.sampling.slots.engine import SlotEngine
from adaroll_jax.sampling.slots.programs import Programs

SLOT_STATE = ("start", "length", "limit", "running")


class Player:
    """A `jit` that notes each new signature, and keeps the slots' lengths as a device would."""

    def __init__(self, decode_steps: int) -> None:
        self.programs: list[tuple[int, str]] = []  # the step that first needed each, and its name
        self.step, self.read, self.live, self._decode_steps = 0, 0, 0, decode_steps

    def jit(self, function: Any, static_argnums: Any = (), **_: Any) -> Callable[..., Any]:
        name, outputs = getattr(function, "func", function).__name__, {}
        program = jax.jit(function, static_argnums=static_argnums)

        def call(*arguments: Any) -> Any:
            leaves, structure = jax.tree.flatten(arguments)
            is_static = [type(x) is int and static_argnums != () for x in leaves]
            key = (
                structure,
                *(x if y else np.shape(x) for x, y in zip(leaves, is_static, strict=True)),
            )
            if key not in outputs:
                outputs[key] = jax.tree.map(_as_the_host_reads, program.eval_shape(*arguments))
                self.programs.append((self.step, name))
            play = getattr(self, f"_{name}", None)
            result = jax.tree.map(lambda x: x, outputs[key])  # the engine edits its lists
            return result._replace(**play(*arguments)) if play else result

        return call

    def _resized_slots(self, pool: Any, kept: np.ndarray) -> dict[str, np.ndarray]:
        slots = {name: getattr(pool, name)[kept] for name in SLOT_STATE}
        return slots | {"running": slots["running"] & (kept >= 0)}

    def _admit(self, pool: Any, _: Any, new: Any) -> dict[str, np.ndarray]:
        slots = {name: getattr(pool, name).copy() for name in SLOT_STATE}
        given = (new.start[: new.used], 0, new.limit[: new.used], True)
        for name, values in zip(SLOT_STATE, given, strict=True):
            slots[name][new.slot[: new.used]] = values
        return slots

    def _decode(self, pool: Any, _: Any, most_idle: float) -> dict[str, np.ndarray]:
        length, running, idled = pool.length, pool.running, 0
        for _ in range(self._decode_steps):
            if idled >= most_idle or not running.any():
                break
            ends = np.where(running, pool.start + length + 1, 1)
            self.live += int(ends[running].sum())
            self.read += int((-(-ends // TILE) * TILE).sum())  # a kernel fetches whole tiles
            idled += pool.running.sum() - running.sum()
            length = length + running
            running = running & (length < pool.limit)
        return {"start": pool.start, "length": length, "limit": pool.limit, "running": running}


def _as_the_host_reads(x: Any) -> Any:
    is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return x if is_key else np.broadcast_to(np.zeros((), x.dtype), x.shape)


def rehearse(config: Config, steps: int) -> Player:
    """Under plain GRPO, which is what the default follows with long replies."""
    shape = dataclasses.replace(shapes_of(config.model.source), layers=1)
    network = Network(shape, config.model, make_mesh(Mesh()), memory=72 * 2**30)
    network.on_cpu, network.kernels = False, network.kernels._replace(reads_live_cache=True)
    sampling, size, count = (
        config.sampling,
        config.allocation.group_size,
        config.allocation.batch_size,
    )
    player, distribution = Player(sampling.decode_steps), TokenDistribution(shape.vocab_size)
    update = Update(network, distribution, config.objective, config.optimizer, jit=player.jit)
    learner, rng = update.descent.init(network.param_shapes), np.random.default_rng(0)
    lengths = uneven_lengths(70, config.data.max_prompt_tokens - 30)
    prompts = [[1] * 30 + [2 + n % 99] * x for n, x in enumerate(lengths)]
    shapes = Shapes(PromptShape.of(prompts), count, count * size, sampling.max_new_tokens)
    engine = SlotEngine(Programs(network, distribution, (-1,), sampling, player.jit), shapes.prompt)
    engine.reserve(sampling.slots, max(count, sampling.slots))
    for player.step in range(1, steps + 1):
        median = (0.35 + 0.2 * player.step / steps) * sampling.max_new_tokens
        limits = rng.choice(uneven_lengths(median, sampling.max_new_tokens), count * size)
        asked = rng.integers(len(lengths), size=count).repeat(size)
        jobs = [
            Job(prompts[asked[n]], limit, (0, 0, 0, 0, n, 0), distribution)
            for n, limit in enumerate(limits.tolist())
        ]
        sequences = run_jobs(engine, learner.weights, jobs, Stopwatch())
        advantages = (rng.random(count) < 0.6).repeat(size) * (np.arange(len(jobs)) % 2 - 0.5)
        update.learn(learner, experience_of(sequences, advantages, shapes))
    return player


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("config")
    parser.add_argument("--steps", type=int, default=100)
    given = parser.parse_args()
    found = rehearse(load_config(given.config), given.steps)
    print(f"{len(found.programs)} programs, the last in step {found.programs[-1][0]}:")
    print(", ".join(f"{name} ({step})" for step, name in found.programs))
    print(f"Attention reads {found.read / found.live:.2f} times the live cache.")
