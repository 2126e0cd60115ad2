"""From questions to scored rollouts, for a training step or an evaluation."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.base.signals import Signals
from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Network, Params
from adaroll_jax.rewards.protocol import TrainerState
from adaroll_jax.rewards.scoring import Scores
from adaroll_jax.sampling.agent_driver import AgentDriver
from adaroll_jax.sampling.driver import Driver
from adaroll_jax.sampling.engine import Engine
from adaroll_jax.sampling.grading import Grading
from adaroll_jax.sampling.paged.engine import PagedEngine
from adaroll_jax.sampling.paged.programs import Programs
from adaroll_jax.sampling.paged.sizes import Sizes
from adaroll_jax.sampling.prompts import PromptShape
from adaroll_jax.sampling.settings import USUAL_SLOTS, Sampling
from adaroll_jax.sampling.stop_strings import StopStrings
from adaroll_jax.tasks.task import Task
from adaroll_solver import Tally

EngineChoice = Engine | Callable[[BaseModel, Sampling], Engine]  # or what makes one


class Plan(NamedTuple):
    """What one batch samples."""

    tally: Tally  # says which question each group asks; more groups may open at any time
    choose: Callable[[Tally, int], np.ndarray]  # given how many may start, the group of each
    seed: tuple[int, int, int]  # the run's, the stream and the step
    cached_prompts: int = 1  # to keep once they are used. One serves if a group starts together.
    adaptive_budget: int = 0  # `choose` is told of outcomes until so many rollouts have started
    in_flight: float = math.inf  # the most rollouts at once, if that is below the engine's capacity


class SampledBatch(NamedTuple):
    """A batch."""

    rollouts: list[Rollout]  # ordered by group, and then by when they started
    scores: Scores  # their rewards as arrays
    slot_steps: int  # the engine's
    seconds: dict[str, float]  # spent on prefill, decode, tools, grading and allocation


class Sampler:
    """Samples for any task that `sizes` were made for.

    `temperature` replaces the settings', and may be 0 for greedy decoding. A batch is given up
    between refills, once `signals` has had one.
    """

    def __init__(
        self,
        model: BaseModel,
        settings: Sampling,
        sizes: Sizes,
        reuse: Reuse,
        *,
        temperature: float | None = None,
        engine: Engine | None = None,
        signals: Signals | None = None,
    ) -> None:
        self.settings, self._sizes, self._signals = settings, sizes, signals or Signals()
        self.prompts, self.most_tokens = sizes.prompt, sizes.most_tokens
        self.distribution = settings.distribution(model.tokenizer.vocab_size, temperature)
        self._stops = stops = StopStrings(settings.stop, model.tokenizer)
        if engine is None:
            network, distribution = model.network, self.distribution
            programs = reuse.made(Programs, network, distribution, stops.stop_ids, settings)
            engine = PagedEngine(programs, sizes)
        self.engine = engine

    def sample(self, params: Params, task: Task, plan: Plan, state: TrainerState) -> SampledBatch:
        timed, engine = Stopwatch(), self.engine
        driver = self._driver(task, plan, timed)
        grading = Grading(task.rewards, plan.tally, state, plan.adaptive_budget)
        in_flight = int(min(engine.capacity, plan.in_flight))
        try:
            with timed("prefill"):
                engine.reserve(in_flight, plan.cached_prompts)
                engine.load(params)
            self._run(driver, grading, plan, in_flight)
            slot_steps = engine.slot_steps
            with timed("grading"):
                rollouts, scores = grading.finish()
        finally:
            engine.unload()
            if task.harness or task.agent:
                with self._signals.shielded():
                    driver.close()
        self._signals.stop_if_asked()  # a signal may have cut the last rewards short
        return SampledBatch(rollouts, scores, slot_steps, dict(timed.seconds))

    def _driver(self, task: Task, plan: Plan, timed: Stopwatch) -> Driver | AgentDriver:
        common = (self.engine, self.settings, self.distribution)
        if not task.agent:
            return Driver(*common, self._stops, self.most_tokens, task, plan.seed, timed)
        return AgentDriver(
            *common,
            stop_ids=self._stops.stop_ids,
            sizes=self._sizes,
            signals=self._signals,
            agent=task.agent,
            task=task,
            seed=plan.seed,
            timed=timed,
            is_ordered=plan.adaptive_budget > 0,
        )

    def _run(
        self, driver: Driver | AgentDriver, grading: Grading, plan: Plan, in_flight: int
    ) -> None:
        """Until `choose` names no more rollouts, and every one that started has been given back."""
        tally, timed, announced = plan.tally, driver.timed, 0
        while True:
            self._signals.stop_if_asked()
            with timed("allocation"):
                chosen = plan.choose(tally, in_flight - len(driver))
            if announced < len(tally) and not driver.task.agent:
                prompts = [tuple(driver.task.prompts[x]) for x in tally.questions[announced:]]
                with timed("prefill"):
                    self.engine.prefetch(prompts, (tally.planned[announced:] > 0).tolist())
                announced = len(tally)
            for group in map(int, chosen):
                driver.start(tally.questions[group], group, tally.start(group))
            if len(driver):
                ended = driver.advance()
                with timed("grading"):
                    grading.add(ended)
            elif grading.is_awaited():  # the allocator may want more once it knows these outcomes
                with timed("grading"):
                    grading.report_all()
            else:
                return


def sizes_for(network: Network, settings: Sampling, tasks: Sequence[Task]) -> Sizes:
    """Those that fit every one of the tasks, for one slot."""
    positions, first = network.shape.max_positions, tasks[0]
    if first.agent:  # whose prompts are not known yet
        room = min(positions // 2, positions - settings.max_new_tokens)
        prompts = PromptShape(max(min(first.renderer.data.max_prompt_tokens, room), 1))
    else:
        prompts = PromptShape.of([ids for task in tasks for ids in task.prompts])
    has_turns = bool(first.harness or first.agent)
    return Sizes(network, prompts, settings.most_tokens(positions, prompts.longest, has_turns))


def made_engine(given: EngineChoice, model: BaseModel, settings: Sampling, most: int) -> Engine:
    """For a run that has at most so many rollouts in flight."""
    settings = dataclasses.replace(settings, slots=min(settings.slots or USUAL_SLOTS, most))
    engine = given(model, settings) if callable(given) and not isinstance(given, Engine) else given
    if not isinstance(engine, Engine):
        raise InputError(
            "engine must be an instance of a subclass of Engine, or a function of (model, "
            f"settings) that makes one, not {engine!r:.80}"
        )
    if not engine.capacity >= 1:
        raise InputError(f"An engine's capacity must be at least 1, not {engine.capacity}")
    return engine
