"""A step's two halves, taken in turn, or with the next step sampled while this one is learnt."""

import ctypes
import math
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor

from adaroll_jax.base.timing import CompileTimer
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.runs.logs import Row
from adaroll_jax.training.collect import Collected
from adaroll_jax.training.trainer import Trainer

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class InTurn:
    """Each step is sampled from the weights that then learn from it."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def collect(self, state: RunState) -> Collected:
        """Whatever can be refused comes here, since `learn` consumes the state."""
        with CompileTimer() as compiling:
            weights = self._trainer.handover.weights(state.learner, state.behind)
            collected = self._trainer.collector.collect(weights, state.allocator, state.step + 1)
        collected.metrics["compile_seconds"] = compiling.seconds
        return collected

    def learn(self, state: RunState, collected: Collected) -> tuple[RunState, Row]:
        started, metrics, model = time.perf_counter(), collected.metrics, self._trainer.model
        if _TRIM and model.folder and model.network.on_cpu:
            _TRIM(0)  # glibc keeps the sampler's middling arrays, where large ones cannot go
        with CompileTimer() as compiling:
            learner, losses = self._trainer.update.learn(state.learner, collected.experience)
        metrics |= {name: x if math.isfinite(x) else None for name, x in losses.items()}
        metrics["update_seconds"] = time.perf_counter() - started
        metrics["compile_seconds"] += compiling.seconds
        metrics["seconds"] = metrics["sampling_seconds"] + metrics["update_seconds"]
        generated = (state.rollouts or 0) + len(collected.rollouts.length)
        return RunState(state.step + 1, learner, collected.allocator, generated), metrics


class Ahead(InTurn):
    """Step t + 1 is sampled while step t is learnt, from the weights that step t - 1 left.

    The state keeps those weights and not their rollouts, so a resume samples them again. The update
    takes the second thread, since rewards and signals need the main one.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._next: Future[Collected] | None = None

    def collect(self, state: RunState) -> Collected:
        """A failure while sampling ahead comes out only here, once the step before it is logged."""
        self._started, sampled, self._next = time.perf_counter(), self._next, None
        if sampled is None:
            return super().collect(state)
        sampled.result().metrics["compile_seconds"] = 0.0  # the last step waited for that
        return sampled.result()

    def learn(self, state: RunState, collected: Collected) -> tuple[RunState, Row]:
        handover = self._trainer.handover
        behind, compiling = handover.copied(state.learner.params), CompileTimer()
        with ThreadPoolExecutor(1, "adaroll-learn") as thread:
            learning = thread.submit(super().learn, state._replace(behind=None), collected)
            if handover.can_overlap and state.step + 1 < self._trainer.config.run.steps:
                with compiling:
                    self._sample(
                        RunState(state.step + 1, state.learner, collected.allocator, behind=behind)
                    )
            state, metrics = learning.result()
        metrics["seconds"] = time.perf_counter() - self._started
        metrics["compile_seconds"] = max(metrics["compile_seconds"], compiling.seconds)
        return state._replace(behind=behind), metrics

    def _sample(self, state: RunState) -> None:
        self._next = Future()
        try:
            with self._trainer.handover.on_sampling_devices():
                self._next.set_result(super().collect(state))
        except BaseException as failure:
            self._next.set_exception(failure)
