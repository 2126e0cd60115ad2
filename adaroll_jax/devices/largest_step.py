"""The engine's and the update's own code, rehearsed on the largest step that a config allows."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from adaroll_jax.config.components import optimizer_of
from adaroll_jax.config.config import Config
from adaroll_jax.config.memory import beside_learner, wanted_for_cache
from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.devices.made_up import experience_of
from adaroll_jax.devices.rehearsal import Rehearsal
from adaroll_jax.grpo.experience import Shapes
from adaroll_jax.grpo.teacher import Distillation, FrozenTeacher
from adaroll_jax.grpo.update import Update
from adaroll_jax.model import lora
from adaroll_jax.model.attention import LONGEST_MASKED
from adaroll_jax.model.network import Network
from adaroll_jax.model.sharding import bytes_a_chip, laid_out_as
from adaroll_jax.sampling.engine import Job
from adaroll_jax.sampling.paged.engine import PagedEngine
from adaroll_jax.sampling.paged.programs import Programs
from adaroll_jax.sampling.paged.sizes import Sizes
from adaroll_jax.sampling.prompts import PromptShape


class _FullPool(Sizes):
    """The pool is at its largest from the start. It need not hold even one rollout."""

    def pool(self, pages: int) -> int:
        return self.most_pages

    @property
    def most_pages(self) -> int:  # type: ignore[override]
        return max(super().most_pages, self.fewest_pages)


class LargestStep:
    """Every prompt and every completion is as long as the settings let it be."""

    def __init__(
        self,
        config: Config,
        network: Network,
        sampling_network: Network | None = None,
        teacher_network: Network | None = None,
    ) -> None:
        """`sampling_network` is that of `Mesh.sampling`'s devices."""
        if teacher_network and not (
            config.data.reward or config.data.environment or config.data.agent
        ):
            config = config.with_single_rollouts()
        config = config.resolved(has_adapters=bool(network.lora))
        allocator, sampling = config.allocation.allocator(), config.sampling
        positions, sampled = network.shape.max_positions, sampling_network or network
        longest = min(config.data.max_prompt_tokens, positions - sampling.max_new_tokens)
        has_turns = bool(config.data.tools or config.data.environment or config.data.agent)
        tokens = sampling.most_tokens(positions, longest, has_turns)
        prompt = PromptShape(longest)
        self.shapes = Shapes(prompt, allocator.most_groups, allocator.most_rollouts, tokens)
        self._rehearsal = self._sampling = rehearsal = Rehearsal(network.mesh)
        if sampling_network:
            self._sampling = Rehearsal(sampled.mesh)
        self._distribution = distribution = sampling.distribution(network.shape.vocab_size)
        sizes, teacher = Sizes(sampled, prompt, tokens), None
        if teacher_network:
            shared = min(x.shape.vocab_size for x in (network, teacher_network))
            distillation = Distillation(teacher_network, config.teacher.weight, shared, (0,))
            distillation.check_context(longest + tokens)
            teacher = FrozenTeacher(distillation, dict)
            teacher.params = rehearsal.hold(teacher.shapes)
        self._update = Update(
            network,
            distribution,
            config.objective,
            config.optimizer,
            transformation=optimizer_of(config.optimizer),
            teacher=teacher,
            is_stale=config.run.lag > 0,
            cache_bytes=wanted_for_cache(config, sizes, allocator),
            jit=rehearsal.jit,
        )
        self.descent = descent = self._update.descent
        if descent.moments_on_host:  # an absent device has no host to move them to
            descent.fetch = lambda _: rehearsal.hold(descent.fetched)
            descent.put_away = lambda _: rehearsal.hold(descent.resident.optimizer)
        self.sizes = beside_learner(config, sizes, allocator, self._update)
        fields = {x.name: getattr(self.sizes, x.name) for x in dataclasses.fields(self.sizes)}
        programs = Programs(sampled, distribution, (0,), sampling, self._sampling.jit)
        self._engine = PagedEngine(programs, _FullPool(**fields))

        self._learner = rehearsal.hold(descent.resident)
        self._weights = self._learner.weights
        self._overlaps = config.run.lag and not sampling_network
        if sampling_network or config.run.lag:
            shapes = jax.tree.map(laid_out_as, sampled.param_shapes, sampled.param_shardings)
            copy = self._sampling.hold(shapes if sampling_network else lora.split(shapes)[0])
            self._weights = lora.join(copy, self._learner.frozen)
            # Under a lag, the next copy arrives before the last is dropped.
            self._older = config.run.lag and self._sampling.hold(lora.split(shapes)[0])
        self.state_bytes = bytes_a_chip(descent.resident)
        self.teacher_bytes = self._update.teacher_bytes
        self.peaks = self._sampling.peaks = rehearsal.peaks

    def phases(self) -> Iterator[str]:
        """Compiles each in turn, and names it first."""
        engine, shapes, sizes = self._engine, self.shapes, self.sizes
        prompts = [[n] * shapes.prompt.longest for n in range(shapes.prompts)]

        def job(tokens: list[int]) -> Job:
            return Job(tokens, 1, (0,) * 6, self._distribution)

        yield self._begin("prefill")
        engine.load(self._weights)
        engine.prefetch(prompts, [True] * len(prompts))
        # The longest context is that of a rollout which is computed again just before its end.
        for tokens in (prompts[0], [0] * sizes.longest):
            engine.submit([job(tokens)])
            engine.scheduler.end(next(iter(engine.scheduler.running)), length=0)

        yield self._begin("decode")
        # While the pool changes its size, one layer exists twice.
        kept = np.zeros((sizes.replicas, engine.sizes.most_pages), np.int32)
        engine.programs.resize_layer(engine.scheduler.pool.store[0], kept)
        engine.submit([job([0])] * engine.capacity)
        engine.step()
        if not self._overlaps:
            engine.unload()

        yield self._begin("update")
        # Short replies are computed with a mask, which may take more memory than a long one does.
        # The shortest of the long ones have the most prompts in a pass.
        lengths = [min(shapes.tokens, x) for x in (LONGEST_MASKED, LONGEST_MASKED + 1)]
        lengths = [*lengths, *[shapes.tokens] * shapes.sequences][: shapes.sequences - 1]
        lengths.append(shapes.tokens)
        sequences = [
            TokenSequence(prompts[n % len(prompts)]).with_reply(np.zeros(length))
            for n, length in enumerate(reversed(lengths))
        ]
        self._update.learn(self._learner, experience_of(sequences, np.ones(len(sequences)), shapes))

    def _begin(self, phase: str) -> str:
        self._rehearsal.phase = self._sampling.phase = phase
        return phase
