"""The engine's and the update's own code, rehearsed on the largest step that a config allows."""

from collections.abc import Iterator

import jax
import numpy as np

from adaroll_jax.config.components import optimizer_of
from adaroll_jax.config.config import Config
from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.devices.made_up import experience_of
from adaroll_jax.devices.rehearsal import Rehearsal, bytes_a_chip
from adaroll_jax.grpo.experience import Shapes
from adaroll_jax.grpo.update import Update
from adaroll_jax.model import lora
from adaroll_jax.model.network import Network
from adaroll_jax.sampling.engine import Job
from adaroll_jax.sampling.prompts import PromptShape
from adaroll_jax.sampling.slots.engine import SlotEngine
from adaroll_jax.sampling.slots.programs import Programs


class LargestStep:
    """Every prompt and every completion is as long as the settings let it be."""

    def __init__(
        self, config: Config, network: Network, sampling_network: Network | None = None
    ) -> None:
        """`sampling_network` is that of `Mesh.sampling`'s devices."""
        config = config.resolved(has_adapters=bool(network.lora))
        allocator = config.allocation.allocator()
        sampling, positions = config.sampling.under(allocator), network.shape.max_positions
        self._cached_prompts = sampling.cached_prompts(allocator)
        self._new_tokens = sampling.max_new_tokens
        longest = min(config.data.max_prompt_tokens, positions - self._new_tokens)
        has_turns = bool(config.data.tools or config.data.environment)
        tokens = sampling.most_tokens(positions, longest, has_turns)
        self._shapes = Shapes(
            PromptShape(longest), allocator.most_groups, allocator.most_rollouts, tokens
        )
        self._rehearsal = rehearsal = Rehearsal(network.mesh, self._new_tokens)
        self._distribution = distribution = sampling.distribution(network.shape.vocab_size)
        self._sampling, sampled = rehearsal, sampling_network or network
        if sampling_network:
            self._sampling = Rehearsal(sampled.mesh, self._new_tokens)
        programs = Programs(sampled, distribution, (0,), sampling, self._sampling.jit)
        # An episode's cache is as wide as if its earlier turns were in its prompt.
        self._last_prompt = longest + tokens - self._new_tokens
        self._engine = SlotEngine(programs, PromptShape(self._last_prompt))
        self._update = Update(
            network,
            distribution,
            config.objective,
            config.optimizer,
            transformation=optimizer_of(config.optimizer),
            is_stale=config.run.lag > 0,
            jit=rehearsal.jit,
        )
        self._learner = rehearsal.hold(self._update.descent.shapes)
        self._weights = self._learner.weights
        self._overlaps = config.run.lag and not sampling_network
        if sampling_network or config.run.lag:
            shapes = jax.tree.map(
                lambda x, s: x.update(sharding=s), sampled.param_shapes, sampled.param_shardings
            )
            copy = self._sampling.hold(shapes if sampling_network else lora.split(shapes)[0])
            self._weights = lora.join(copy, self._learner.frozen)
            # Under a lag, the next copy arrives before the last is dropped.
            self._older = config.run.lag and self._sampling.hold(lora.split(shapes)[0])
        self.state_bytes = bytes_a_chip(self._update.descent.shapes)
        self.peaks = self._sampling.peaks = rehearsal.peaks

    def phases(self) -> Iterator[str]:
        """Compiles each in turn, and names it first."""
        engine, shapes, held = self._engine, self._shapes, self._cached_prompts
        prompts = [[n] * self._last_prompt for n in range(shapes.prompts)]

        def job(prompt: list[int]) -> Job:
            return Job(prompt, self._new_tokens, (0,) * 6, self._distribution)

        yield self._begin("prefill")
        engine.reserve(engine.capacity, held)
        engine.load(self._weights)
        engine.prefetch(prompts, [n < held for n in range(len(prompts))])

        yield self._begin("decode")
        engine.submit([job(prompts[0])] * max(engine.capacity - 1, 1))
        engine.step()
        # The pool now widens to its limit, and a prompt that is not held is computed beside it.
        if engine.capacity > 1:
            engine.submit([job(prompts[-1])])
        engine.step()
        if not self._overlaps:
            engine.unload()

        yield self._begin("update")
        asked = [TokenSequence(ids[: shapes.prompt.longest]) for ids in prompts]
        reply = np.zeros(shapes.tokens)
        sequences = [asked[n % len(asked)].with_reply(reply) for n in range(shapes.sequences)]
        self._update.learn(self._learner, experience_of(sequences, np.ones(len(sequences)), shapes))

    def _begin(self, phase: str) -> str:
        self._rehearsal.phase = self._sampling.phase = phase
        return phase
