"""Counts the programs that a preset would compile for an H100, and the work that they would waste.

python -m experiments.speed.programs qwen2.5-1.5b-math --mean-length 400 --steps 20

The engine's and the update's planning are the real ones. Each program is only traced, and the
host plays the slots. Prompts and replies have log-normal lengths.
"""

import argparse
import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adaroll_jax import Config, Mesh, load_config
from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.config.memory import beside_learner, wanted_for_cache
from adaroll_jax.devices.benchmark import uneven_lengths
from adaroll_jax.devices.estimate import lengths_with_mean
from adaroll_jax.devices.made_up import experience_of, run_jobs
from adaroll_jax.devices.targets import find_target
from adaroll_jax.grpo.experience import Shapes
from adaroll_jax.grpo.update import Update
from adaroll_jax.model.attention import LONGEST_MASKED
from adaroll_jax.model.base_model import shapes_of
from adaroll_jax.model.kernels import TILE
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.model.paged_attention import over_the_pool
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.engine import Job
from adaroll_jax.sampling.paged.engine import PagedEngine
from adaroll_jax.sampling.paged.programs import Programs
from adaroll_jax.sampling.paged.sizes import Sizes
from adaroll_jax.sampling.prompts import PromptShape

OF_THE_MODEL = ("prefill", "prefill_shared", "decode", "add_bundle", "add_shared")


class _Described(jax.ShapeDtypeStruct):
    """An array on the device. It reads as zeros."""

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.zeros(self.shape, self.dtype)

    def __float__(self) -> float:
        return 0.0


class Player:
    """A `jit` that notes each new signature, and counts what the programs would compute."""

    def __init__(self, decode_steps: int) -> None:
        self.programs: list[tuple[int, str]] = []  # the step that first needed each, and its name
        self.step, self._decode_steps, self.counts = 0, decode_steps, collections.Counter[str]()

    def jit(self, function: Any, static_argnums: Any = (), **_: Any) -> Callable[..., Any]:
        name, outputs = getattr(function, "func", function).__name__, {}
        program = jax.jit(function, static_argnums=static_argnums)

        def call(*arguments: Any) -> Any:
            leaves, structure = jax.tree.flatten(arguments)
            key = (structure, *(x if static_argnums else np.shape(x) for x in leaves))
            if key not in outputs:
                outputs[key] = program.eval_shape(*arguments)
                self.programs.append((self.step, name))
            result = jax.tree.map(lambda x: _Described(x.shape, x.dtype), outputs[key])
            return getattr(self, f"_{name}", lambda x, *_: x)(result, *arguments)

        return call

    def _prefill(self, result: Any, params: Any, tokens: Any, at: Any, count: Any, _: Any) -> Any:
        self.counts["prefilled"] += int(count.sum())
        return result

    def _decode(self, result: Any, store: Any, _: Any, slots: Any, most_idle: float) -> Any:
        counts, idled = 0 * slots.left, 0
        for _ in range(self._decode_steps):
            if idled >= most_idle or not (running := counts < slots.left).any():
                break
            counts += running
            self.counts["live"] += int((slots.at + counts)[running].sum())
            self.counts["steps"] += 1
            self.counts["read"] += int(np.prod(store[0].keys.shape[2:4]))
            idled += int(np.count_nonzero((slots.left > 0) & (counts == slots.left)))
        self.counts["decoded"] += int(counts.sum())
        return store, result[1]._replace(added=counts)

    def _add_bundle(self, totals: Any, *arguments: Any) -> Any:
        """Counts the scores of the replies' tokens. A fused kernel computes whole tiles of them."""
        rows, bundle = arguments[4:6]
        members, width = bundle.members[: bundle.used], rows.mask.shape[1]
        lengths = rows.mask.sum(axis=1)[members] * (members >= 0)
        before = bundle.prompts.context_length[bundle.prompt[: bundle.used]]
        self.counts["needed"] += int((lengths * (before[..., None] + (lengths + 1) / 2)).sum())
        if width > LONGEST_MASKED:
            tiles = -(-(before + lengths[..., 0]) // TILE)
            self.counts["computed"] += int((tiles * (tiles + 1) // 2).sum()) * TILE**2
        else:
            stored = len(bundle.prompts.shared) + bundle.prompts.prefix.shape[1]
            self.counts["computed"] += before.size * width * (stored + width)
        return totals


def rehearse(config: Config, mean_length: float, steps: int) -> Player:
    """Under plain GRPO, with every rollout trained on."""
    config = config.replace({"Allocation.strategy": "uniform", "Model.dtype": "bfloat16"})
    sampling, allocator = config.sampling, config.allocation.allocator()
    shape, mesh, memory = (
        shapes_of(config.model.source),
        make_mesh(Mesh()),
        find_target("h100").memory,
    )
    # The whole model decides the sizes, and one of its layers is traced.
    whole, network = (
        Network(x, config.model, mesh, memory)
        for x in (shape, dataclasses.replace(shape, layers=1))
    )
    for each in (whole, network):
        each.on_cpu, each.kernels = False, each.kernels._replace(paged=over_the_pool)
    player, distribution = Player(sampling.decode_steps), TokenDistribution(shape.vocab_size)
    lengths = uneven_lengths(70, config.data.max_prompt_tokens - 30)
    prompts = [[1] * 30 + [2 + n % 99] * x for n, x in enumerate(lengths)]
    shapes = Shapes(
        PromptShape.of(prompts), allocator.batch_size, allocator.budget, sampling.max_new_tokens
    )
    sizes, parts = (
        Sizes(whole, shapes.prompt, shapes.tokens),
        (distribution, config.objective, config.optimizer),
    )
    planned = Update(whole, *parts, cache_bytes=wanted_for_cache(config, sizes, allocator))
    programs = Programs(network, distribution, (-1,), sampling, player.jit)
    engine = PagedEngine(programs, beside_learner(config, sizes, allocator, planned))
    update, rng = Update(network, *parts, jit=player.jit), np.random.default_rng(0)
    learner = update.descent.init(network.param_shapes)
    for player.step in range(1, steps + 1):
        limits = rng.choice(lengths_with_mean(mean_length, shapes.tokens, 10_000), shapes.sequences)
        asked = rng.integers(len(lengths), size=shapes.prompts).repeat(allocator.group_size)
        jobs = [
            Job(prompts[asked[n]], limit, (0, 0, 0, 0, n, 0), distribution)
            for n, limit in enumerate(limits.tolist())
        ]
        sequences = run_jobs(engine, learner.weights, jobs, Stopwatch())
        update.learn(learner, experience_of(sequences, np.ones(len(jobs)), shapes))
    weights = whole.decoding_bytes * sizes.page // sizes.page_bytes  # in cached positions
    player.counts.update(dict.fromkeys(["read", "live"], player.counts["steps"] * weights))
    return player


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.speed.programs")
    parser.add_argument("config")
    parser.add_argument("--mean-length", type=int, required=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--gin_param", action="append", default=[])
    given = parser.parse_args()
    found = rehearse(load_config(given.config, given.gin_param), given.mean_length, given.steps)
    counts, names = found.counts, collections.Counter(name for _, name in found.programs)
    large = sum(names[name] for name in OF_THE_MODEL)
    print(
        f"{names.total()} programs, the last in step {found.programs[-1][0]}; {large} run layers."
    )
    print(", ".join(f"{name} ({count})" for name, count in names.items()))
    print(f"Decoding reads {counts['read'] / counts['live']:.2f} times the weights and live pages.")
    print(
        f"Prefill computes {counts['prefilled'] / counts['decoded']:.2f} tokens for each decoded."
    )
    print(f"The update wastes {1 - counts['needed'] / counts['computed']:.0%} of its attention.")


if __name__ == "__main__":
    main()
