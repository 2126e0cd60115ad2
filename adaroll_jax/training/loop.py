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
from adaroll_jax.sampling.scheduler import Rollouts
from adaroll_jax.training.bookkeeping import Bookkeeper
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
                state, metrics, rollouts = take_step(trainer, state)
            books.record(state, metrics, rollouts)


def take_step(trainer: Trainer, state: RunState) -> tuple[RunState, dict[str, Any], Rollouts]:
    """Whatever can be refused comes in `collect`, since `learn` consumes the state."""
    step, started = state.step + 1, time.perf_counter()
    with CompileTimer() as compiling:
        experience, allocator, rollouts, metrics = trainer.collector.collect(
            state.learner.weights, state.allocator, step
        )
        collected = time.perf_counter()
        if _TRIM and trainer.model.folder and trainer.model.network.on_cpu:
            _TRIM(0)  # glibc keeps the sampler's middling arrays, where large ones cannot go
        learner, losses = trainer.update.learn(state.learner, experience)

    metrics |= {name: x if math.isfinite(x) else None for name, x in losses.items()}
    metrics["update_seconds"] = time.perf_counter() - collected
    metrics |= {"seconds": time.perf_counter() - started, "compile_seconds": compiling.seconds}
    generated = (state.rollouts or 0) + len(rollouts.length)
    return RunState(step, learner, allocator, generated), metrics, rollouts
