"""A step's own programs, compiled at the largest shapes that a config allows."""

import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from adaroll_jax.config.config import Config
from adaroll_jax.grpo.batch import Batch
from adaroll_jax.grpo.loss import Shared
from adaroll_jax.grpo.packing import plan_bundles
from adaroll_jax.grpo.update import Update
from adaroll_jax.model.network import Network
from adaroll_jax.model.sharding import sharding
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.pool import Admissions
from adaroll_jax.sampling.programs import Programs
from adaroll_jax.sampling.prompts import Prompts

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def bytes_a_chip(tree: Any) -> int:
    """An array that appears twice counts once."""
    arrays = {id(x): x for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct)}
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays.values()
    )


class Step:
    """Mirrors `Trainer.step` on shapes alone: the same programs, with the same arrays alive."""

    def __init__(self, config: Config, network: Network) -> None:
        allocator = config.allocation.allocator()
        self._questions, self._rollouts = allocator.most_groups, allocator.most_rollouts
        sampling, self._room = (
            config.sampling.under(allocator),
            config.sampling.prompt_room(allocator),
        )
        distribution = TokenDistribution(
            network.shape.vocab_size, sampling.temperature, sampling.top_p
        )
        self._config, self._everywhere = config, sharding(network.mesh, (), ())
        self._programs = Programs(network, distribution, (0,), sampling)
        self._update = Update(network, distribution, config.objective, config.optimizer)
        self.learner = self._update.learner_shapes
        longest = min(
            config.data.max_prompt_tokens, network.shape.max_positions - sampling.max_new_tokens
        )
        self._prompts = Prompts.pad([[0] * longest] * self._questions, self._questions, longest)
        self.peaks: dict[str, int] = {}  # bytes a chip, by phase

    def phases(self) -> Iterator[str]:
        """Compiles each in turn, and names it first."""
        yield "prefill"
        pages = self._prefill()
        yield "decode"
        self._decode(pages)
        yield "update"
        self._learn()

    def _prefill(self, pages: Any = None, phase: str = "prefill", beside: Any = None) -> Any:
        programs, prompts = self._programs, self._prompts
        rows = programs.prefill_rows(self._room, prompts.width())
        if pages is None:
            shape = (math.ceil(self._room / rows) * rows, programs.positions(prompts.width()))
            pages = _outputs(programs.no_pages.lower(*shape).compile())
        some = prompts.take(np.arange(rows), rows)
        page, _ = self._run(
            phase, programs.prefill, self.learner.weights, some, beside=(pages, beside)
        )
        return self._run(phase, programs.write_page, pages, page, np.int32(0), beside=beside)

    def _decode(self, prefixes: Any) -> None:
        programs, settings = self._programs, self._programs.settings
        slots = programs.rows(settings.slots)
        width = programs.positions(self._prompts.width() + settings.max_new_tokens)
        weights = self._run("decode", programs.weights, self.learner.weights, beside=prefixes)
        pool = _outputs(programs.empty.lower(slots, width).compile())
        key = jax.eval_shape(jax.random.key, 0).update(sharding=self._everywhere)
        new = Admissions._make([np.int32(0), *np.zeros((7, slots), np.int32)])
        self._run("decode", programs.admit, pool, prefixes, key, new, beside=weights)
        resize = jax.jit(lambda *x: programs.resize_layer(*x, width))
        self._run("decode", resize, pool.cache[0], new.slot, beside=(pool, weights, prefixes))
        self._run("decode", programs.decode, pool, weights, np.float32(1), beside=prefixes)
        if self._questions > self._room:  # later prompts are computed beside the pool
            self._prefill(prefixes, "decode", beside=(pool, weights))

    def _learn(self) -> None:
        learner, gradient, count = self.learner, self._update.gradient, self._rollouts
        width, group_id = self._config.sampling.max_new_tokens, np.arange(count) % self._questions
        tokens = np.zeros((count, width), np.int32)
        rows = (tokens, tokens.astype(bool), tokens.astype(np.float32))
        batch = Batch(self._prompts, group_id, *rows, np.zeros(count), np.ones(count, bool))
        weighted = self._run("update", gradient.weigh, batch)
        totals = self._run("update", gradient.no_totals, learner.params, weighted, Shared())
        bundles = plan_bundles(
            self._prompts,
            group_id,
            np.full(count, width),
            width=width,
            micro_batch=min(self._config.optimizer.micro_batch, count),
            devices=self._programs.devices,
        )
        models = (learner.params, learner.reference, learner.frozen, Shared())
        self._run("update", gradient.add_bundle, totals, *models, weighted, next(bundles), True)
        self._run("update", self._update.apply, learner, totals.gradient)

    def _run(self, phase: str, program: Any, *arguments: Any, beside: Any = None) -> Any:
        """Counts the program's peak, with the learner and `beside` alive. Gives its outputs."""
        given = jax.tree.map(self._on_the_slice, arguments)
        others = bytes_a_chip((self.learner, beside, given)) - bytes_a_chip(given)
        traced = program.trace(*given)
        try:
            compiled = traced.lower().compile()
        except jax.errors.JaxRuntimeError as error:
            if not (found := re.search(r"space hbm\. Used ([\d.]+)(\w?) of", str(error))):
                raise
            peak = int(float(found[1]) * _UNITS[found[2]])
            outputs = jax.tree.map(self._on_the_slice, traced.out_info)
        else:
            sizes, outputs = compiled.memory_analysis(), _outputs(compiled)
            peak = max(sizes.argument_size_in_bytes, bytes_a_chip(given))  # it drops unused ones
            peak += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            peak += sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
        self.peaks[phase] = max(self.peaks.get(phase, 0), peak + others)
        return outputs

    def _on_the_slice(self, x: Any) -> jax.ShapeDtypeStruct:
        """What the host passes in goes to every chip."""
        if isinstance(x, jax.ShapeDtypeStruct) and x.sharding:
            return x
        kind = jax.dtypes.canonicalize_dtype(jax.typeof(x).dtype)
        return jax.ShapeDtypeStruct(np.shape(x), kind, sharding=self._everywhere)


def _outputs(compiled: Any) -> Any:
    return jax.tree.map(
        lambda x, layout: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout),
        compiled.out_info,
        compiled.output_shardings,
    )
