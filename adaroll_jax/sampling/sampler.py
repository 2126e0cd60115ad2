"""From questions to scored rollouts, for a training step or an evaluation."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.base.signals import Signals
from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Params
from adaroll_jax.rewards.protocol import TrainerState
from adaroll_jax.rewards.scoring import Scores
from adaroll_jax.sampling.driver import Driver
from adaroll_jax.sampling.engine import Engine
from adaroll_jax.sampling.grading import Grading
from adaroll_jax.sampling.prompts import PromptShape
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.sampling.slots.engine import SlotEngine
from adaroll_jax.sampling.slots.programs import Programs
from adaroll_jax.sampling.stop_strings import StopStrings
from adaroll_jax.tasks.task import Task
from adaroll_solver import Tally

EngineChoice = Engine | Callable[[BaseModel, Sampling], Engine]  # or what makes one


class Plan(NamedTuple):
    """What one batch samples."""

    tally: Tally  # says which question each group asks; more groups may open at any time
    choose: Callable[[Tally, int], np.ndarray]  # given how many may start, the group of each
    seed: tuple[int, int, int]  # the run's, the stream and the step
    cached_prompts: int  # how many the engine should hold at once
    adaptive_budget: int = 0  # `choose` is told of outcomes until so many rollouts have started
    in_flight: float = math.inf  # the most rollouts at once, if that is below the engine's capacity


class Sampled(NamedTuple):
    """A batch."""

    rollouts: list[Rollout]  # ordered by group, and then by when they started
    scores: Scores  # their rewards as arrays
    slot_steps: int  # the engine's
    seconds: dict[str, float]  # spent on prefill, decode, tools, grading and allocation


class Sampler:
    """Samples for any of `tasks`, with programs whose shapes fit them all.

    `temperature` replaces the settings', and may be 0 for greedy decoding. A batch is given up
    between refills, once `signals` has had one.
    """

    def __init__(
        self,
        model: BaseModel,
        settings: Sampling,
        tasks: Sequence[Task],
        reuse: Reuse,
        *,
        temperature: float | None = None,
        engine: Engine | None = None,
        signals: Signals | None = None,
    ) -> None:
        self.settings, self._signals = settings, signals or Signals()
        self.prompts = PromptShape.of([ids for task in tasks for ids in task.prompts])
        positions, longest = model.network.shape.max_positions, self.prompts.longest
        self.most_tokens = settings.most_tokens(positions, longest, bool(tasks[0].harness))
        self.distribution = settings.distribution(model.tokenizer.vocab_size, temperature)
        stops = StopStrings(settings.stop, model.tokenizer)
        if engine is None:
            network, distribution = model.network, self.distribution
            programs = reuse.made(Programs, network, distribution, stops.stop_ids, settings)
            engine = SlotEngine(programs, self.prompts, self.most_tokens)
        self.engine = engine
        self._driver = partial(Driver, engine, settings, self.distribution, stops, self.most_tokens)

    def sample(self, params: Params, task: Task, plan: Plan, state: TrainerState) -> Sampled:
        timed, engine = Stopwatch(), self.engine
        driver = self._driver(task, plan.seed, timed)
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
            if task.harness:
                with self._signals.shielded():
                    task.harness.close_episodes()
        self._signals.stop_if_asked()  # a signal may have cut the last rewards short
        return Sampled(rollouts, scores, slot_steps, dict(timed.seconds))

    def _run(self, driver: Driver, grading: Grading, plan: Plan, in_flight: int) -> None:
        """Until `choose` names no more rollouts, and every one that started has been given back."""
        tally, timed, announced = plan.tally, driver.timed, 0
        while True:
            self._signals.stop_if_asked()
            with timed("allocation"):
                chosen = plan.choose(tally, in_flight - len(driver))
            if announced < len(tally):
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


def made_engine(given: EngineChoice, model: BaseModel, settings: Sampling) -> Engine:
    engine = given(model, settings) if callable(given) and not isinstance(given, Engine) else given
    if not isinstance(engine, Engine):
        raise InputError(
            "engine must be an instance of a subclass of Engine, or a function of (model, "
            f"settings) that makes one, not {engine!r:.80}"
        )
    if not engine.capacity >= 1:
        raise InputError(f"An engine's capacity must be at least 1, not {engine.capacity}")
    return engine
