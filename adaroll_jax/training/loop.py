"""The training loop: collect, learn, and keep the books."""

import ctypes
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from adaroll_jax.base.progress import Progress
from adaroll_jax.base.timing import CompileTimer
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.runs.journal import Row
from adaroll_jax.sampling.scheduler import Rollouts
from adaroll_jax.training.bookkeeping import Bookkeeper
from adaroll_jax.training.collect import Collected
from adaroll_jax.training.trainer import Trainer

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def run_loop(
    trainer: Trainer, books: Bookkeeper, callbacks: Sequence[Callable[..., Any]], progress: Progress
) -> None:
    """Takes a run from its latest checkpoint to its end."""
    state = books.state if books.has_state else trainer.initial_state(progress)
    steps = range(state.step + 1, trainer.config.run.steps + 1)
    with books.saving_on_failure():
        books.begin(state, callbacks)
        for step in progress.track("Training", steps, state.step):
            if books.is_last():
                break
            with books.journal.profiling(step):
                collected = collect(trainer, state)
                with trainer.signals.shielded():  # the update consumes the last whole state
                    state, metrics = learn(trainer, state, collected)
                    books.log(state, metrics, collected.rollouts)
            books.end_step(metrics, collected.rollouts)


def collect(trainer: Trainer, state: RunState) -> Collected:
    """Whatever can be refused comes here, since `learn` consumes the state."""
    with CompileTimer() as compiling:
        collected = trainer.collector.collect(
            state.learner.weights, state.allocator, state.step + 1
        )
    collected.metrics["compile_seconds"] = compiling.seconds
    return collected


def learn(trainer: Trainer, state: RunState, collected: Collected) -> tuple[RunState, Row]:
    started, metrics = time.perf_counter(), collected.metrics
    if _TRIM and trainer.model.folder and trainer.model.network.on_cpu:
        _TRIM(0)  # glibc keeps the sampler's middling arrays, where large ones cannot go
    with CompileTimer() as compiling:
        learner, losses = trainer.update.learn(state.learner, collected.experience)
    metrics |= {name: x if math.isfinite(x) else None for name, x in losses.items()}
    metrics["update_seconds"] = time.perf_counter() - started
    metrics["compile_seconds"] += compiling.seconds
    metrics["seconds"] = metrics["sampling_seconds"] + metrics["update_seconds"]
    generated = (state.rollouts or 0) + len(collected.rollouts.length)
    return RunState(state.step + 1, learner, collected.allocator, generated), metrics


def take_step(trainer: Trainer, state: RunState) -> tuple[RunState, Row, Rollouts]:
    """A step without its bookkeeping, for benchmarks."""
    collected = collect(trainer, state)
    return *learn(trainer, state, collected), collected.rollouts
