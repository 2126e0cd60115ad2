"""The engine's and the update's own code, rehearsed on the largest step that a config allows."""

from collections.abc import Iterator

import jax
import numpy as np

from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.config.components import optimizer_of
from adaroll_jax.config.config import Config
from adaroll_jax.devices.rehearsal import Rehearsal, bytes_a_chip
from adaroll_jax.grpo.experience import Experience
from adaroll_jax.grpo.update import Update
from adaroll_jax.model import lora
from adaroll_jax.model.network import Network
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.engine import Request
from adaroll_jax.sampling.prompts import PromptSet
from adaroll_jax.sampling.slots.engine import SlotEngine
from adaroll_jax.sampling.slots.programs import Programs
from adaroll_solver import Tally


class LargestStep:
    """Every prompt and every completion is as long as the settings let it be."""

    def __init__(
        self, config: Config, network: Network, sampling_network: Network | None = None
    ) -> None:
        """`sampling_network` is that of `Mesh.sampling`'s devices."""
        config = config.resolved(has_adapters=bool(network.lora))
        self._allocator = allocator = config.allocation.allocator()
        self._room, sampling = (
            config.sampling.prompt_room(allocator),
            config.sampling.under(allocator),
        )
        self._new_tokens = sampling.max_new_tokens
        self._episode_tokens = 0
        if config.data.tools or config.data.environment:
            room = network.shape.max_positions - config.data.max_prompt_tokens
            self._episode_tokens = max(min(sampling.max_episode_tokens, room), self._new_tokens)
        self._rehearsal = rehearsal = Rehearsal(network.mesh, self._new_tokens)
        distribution = TokenDistribution(
            network.shape.vocab_size, sampling.temperature, sampling.top_p, sampling.top_k
        )
        self._sampling, sampled = rehearsal, sampling_network or network
        if sampling_network:
            self._sampling = Rehearsal(sampled.mesh, self._new_tokens)
        programs = Programs(sampled, distribution, (0,), sampling, self._sampling.jit)
        self._engine = SlotEngine(programs)
        self._update = Update(
            network,
            distribution,
            config.objective,
            config.optimizer,
            transformation=optimizer_of(config.optimizer),
            is_stale=config.run.lag > 0,
            jit=rehearsal.jit,
        )
        self._learner = rehearsal.hold(self._update.learner_shapes)
        self._weights, self._overlaps = (
            self._learner.weights,
            config.run.lag and not sampling_network,
        )
        if sampling_network or config.run.lag:
            shapes = jax.tree.map(
                lambda x, s: x.update(sharding=s), sampled.param_shapes, sampled.param_shardings
            )
            copy = self._sampling.hold(shapes if sampling_network else lora.split(shapes)[0])
            self._weights = lora.join(copy, self._learner.frozen)
            # Under a lag, the next copy arrives before the last is dropped.
            self._older = config.run.lag and self._sampling.hold(lora.split(shapes)[0])
        longest = min(config.data.max_prompt_tokens, network.shape.max_positions - self._new_tokens)
        self._prompts = PromptSet([[0] * longest], longest)
        self.state_bytes = bytes_a_chip(self._update.learner_shapes)
        self.peaks = self._sampling.peaks = rehearsal.peaks

    def phases(self) -> Iterator[str]:
        """Compiles each in turn, and names it first."""
        tally = Tally(1)
        groups = np.arange(self._allocator.most_groups)
        tally.open(0 * groups, 1 * (groups < self._room))  # the rest are computed when needed
        request = Request(self._weights, self._prompts, jax.random.key(0), tally, self._room)
        if self._episode_tokens:  # the cache is as wide as if the earlier turns were in the prompt
            longest = self._prompts.longest + self._episode_tokens - self._new_tokens
            request = request._replace(prompts=PromptSet([[0] * longest], longest))
        yield self._begin("prefill")
        decoding = self._engine.open(request, Stopwatch())

        yield self._begin("decode")
        decoding.start([(0, number) for number in range(max(self._engine.capacity - 1, 1))])
        decoding.advance()
        # The pool now widens to its limit, and a prompt that is not held is computed beside it.
        decoding.start([(len(tally) - 1, 0)][: self._engine.capacity - len(decoding)])
        decoding.advance()
        if not self._overlaps:
            del decoding

        yield self._begin("update")
        count = self._allocator.most_rollouts
        tokens = np.zeros((count, self._episode_tokens or self._new_tokens), np.int32)
        rows = (np.arange(count) % len(tally), tokens, tokens == 0, tokens.astype(np.float32))
        prompts = self._prompts.padded(tally.questions, len(tally))
        self._update.learn(self._learner, Experience(prompts, *rows, *np.ones((2, count))))

    def _begin(self, phase: str) -> str:
        self._rehearsal.phase = self._sampling.phase = phase
        return phase
