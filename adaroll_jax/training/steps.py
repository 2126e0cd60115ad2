"""A step's two halves, taken in turn, or with the next step sampled while this one is learnt."""

import ctypes
import math
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import jax

from adaroll_jax.base.timing import CompileTimer
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.grpo.experience import Experience
from adaroll_jax.grpo.update import Learnt, Update
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.runs.logs import Row
from adaroll_jax.training.weight_sync import WeightSync
from adaroll_solver.allocation.protocol import State

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Collected(NamedTuple):
    """A step's first half. Only the experience goes on to the update."""

    experience: Experience
    rollouts: list[Rollout]
    allocator: State  # for the next step
    metrics: Row
    # Gives that state again, once the allocator has seen `Learnt.projections`.
    measured: Callable[[jax.Array], State] | None = None


class RolloutSource(Protocol):
    """The model's own samples, or demonstrations."""

    def collect(self, state: RunState) -> Collected:
        """The rollouts of the step after `state`, which stays as it is."""

    def metrics_of(self, learnt: Learnt) -> Row:
        """What the log is to have of the update."""


class Steps:
    """Each step is sampled from the weights that then learn from it."""

    def __init__(self, source: RolloutSource, update: Update, model: BaseModel) -> None:
        self._source, self._update = source, update
        self._trims = model.folder and model.network.on_cpu

    def collect(self, state: RunState) -> Collected:
        """Whatever can be refused comes here, since `learn` consumes the state."""
        started = time.perf_counter()
        with CompileTimer() as compiling:
            collected = self._source.collect(state)
        collected.metrics["sampling_seconds"] = time.perf_counter() - started
        collected.metrics["compile_seconds"] = compiling.seconds
        return collected

    def learn(self, state: RunState, collected: Collected) -> tuple[RunState, Row]:
        started, metrics = time.perf_counter(), collected.metrics
        if _TRIM and self._trims:
            _TRIM(0)  # glibc keeps the sampler's middling arrays, where large ones cannot go
        with CompileTimer() as compiling:
            learnt = self._update.learn(state.learner, collected.experience)
        figures = self._source.metrics_of(learnt)
        metrics |= {name: x if math.isfinite(x) else None for name, x in figures.items()}
        allocator = collected.allocator
        if collected.measured and learnt.projections is not None:
            allocator = collected.measured(learnt.projections)
        metrics["update_seconds"] = time.perf_counter() - started
        metrics["compile_seconds"] += compiling.seconds
        metrics["seconds"] = metrics["sampling_seconds"] + metrics["update_seconds"]
        generated = (state.rollouts or 0) + len(collected.rollouts)
        return RunState(state.step + 1, learnt.learner, allocator, generated), metrics


class LaggedSteps(Steps):
    """Step t + 1 is sampled while step t is learnt, from the weights that step t - 1 left.

    The state keeps those weights and not their rollouts, so a resume samples them again. The update
    takes the second thread, since rewards and signals need the main one.
    """

    def __init__(
        self,
        source: RolloutSource,
        update: Update,
        model: BaseModel,
        sync: WeightSync,
        last_step: Callable[[RunState], int],
    ) -> None:
        super().__init__(source, update, model)
        self._sync, self._last_step = sync, last_step
        self._next: Future[Collected] | None = None

    def collect(self, state: RunState) -> Collected:
        """A failure while sampling ahead comes out only here, once the step before it is logged."""
        self._started, sampled, self._next = time.perf_counter(), self._next, None
        if sampled is None:
            return super().collect(state)
        sampled.result().metrics["compile_seconds"] = 0.0  # the last step waited for that
        return sampled.result()

    def learn(self, state: RunState, collected: Collected) -> tuple[RunState, Row]:
        collected = collected._replace(measured=None)  # the next step is planned before that
        lagged, compiling = self._sync.copied(state.learner.params), CompileTimer()
        ahead = RunState(state.step + 1, state.learner, collected.allocator, lagged_params=lagged)
        with ThreadPoolExecutor(1, "adaroll-learn") as thread:
            learning = thread.submit(super().learn, state._replace(lagged_params=None), collected)
            if self._sync.can_overlap and ahead.step < self._last_step(ahead):
                with compiling:
                    self._sample(ahead)
            state, metrics = learning.result()
        metrics["seconds"] = time.perf_counter() - self._started
        metrics["compile_seconds"] = max(metrics["compile_seconds"], compiling.seconds)
        return state._replace(lagged_params=lagged), metrics

    def _sample(self, state: RunState) -> None:
        self._next = Future()
        try:
            with self._sync.on_sampling_devices():
                self._next.set_result(super().collect(state))
        except BaseException as failure:
            self._next.set_exception(failure)
