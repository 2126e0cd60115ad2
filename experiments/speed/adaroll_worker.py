"""Our trainer, a step at a time."""

import itertools
import sys
import time
from typing import Any

import jax
import numpy as np

from adaroll_jax import Config, Step, TrainingSet, grade, train
from adaroll_jax.base.timing import seconds_covered
from experiments.speed.job import LEARNING_RATE, PHASES, Baton, Job, MixedRewards


class CompileClock:
    """A new length can compile in any step, so that time is measured and set apart."""

    def __init__(self) -> None:
        self.programs = 0
        self.spans: list[tuple[float, float]] = []
        self._idle_from: dict[float, float] = {}  # by the start of a span
        jax.monitoring.register_scalar_listener(self._drain)
        jax.monitoring.register_event_time_span_listener(self._listen)

    def _drain(self, event: str, value: float, **_: Any) -> None:
        """Work that was dispatched earlier would run beside the compiler, and go uncounted."""
        if event.startswith("/jax/core/compile/"):
            jax.block_until_ready(jax.live_arrays())
            self._idle_from[value] = time.time()

    def _listen(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self.programs += event.endswith("backend_compile_duration")
            self.spans.append((self._idle_from[start_time], end_time))


def main() -> None:
    job, baton, clock = Job.given(), Baton(), CompileClock()
    mixed = MixedRewards(job)

    def reward(response: str, answer: str) -> float:
        grade(response, answer)  # paid for, though the reward is arranged
        return mixed(answer)

    def report(step: Step) -> None:
        metrics, now = step.metrics, time.time()
        began = now - metrics["seconds"]
        marks = [
            began,
            began + metrics["prefill_seconds"],
            began + metrics["sampling_seconds"],
            now,
        ]
        figures = {name: metrics[f"{name}_seconds"] for name in PHASES}
        spans = itertools.pairwise(marks)
        for name, span in zip(("prefill", "decode", "update"), spans, strict=True):
            figures[name] -= seconds_covered(clock.spans, *span)
        figures |= {name: metrics[name] for name in ("tokens", "occupancy", "mixed_groups")}
        compiling = seconds_covered(clock.spans, began, now)
        figures |= {"seconds": metrics["seconds"] - compiling, "compile": compiling}
        figures["programs"] = clock.programs
        baton.hand_back(**figures, questions=len(metrics["group_sizes"]), version=jax.__version__)
        baton.take()  # after the last step, the race ends this process here

    settings = {
        "Run.steps": job.steps,
        "Run.eval_every": 0,
        "Model.source": job.model,
        "Model.dtype": job.dtype,
        "Model.remat": False,
        "Allocation.strategy": job.strategy,
        "Allocation.batch_size": job.questions,
        "Allocation.group_size": job.group_size,
        "Sampling.slots": job.slots,
        "Sampling.max_new_tokens": job.new_tokens,
        "Optimizer.learning_rate": LEARNING_RATE,
        "Optimizer.micro_batch": job.micro_batch,
        "Teacher.source": job.teacher,
    }
    # Undoes the run's shuffle, so that its steps take `job.rows` in order, as TRL's do.
    order = np.argsort(TrainingSet(len(job.rows)).shuffled(1, len(job.rows)))
    baton.take()
    train(
        Config.from_bindings(settings),
        f"{sys.argv[1]}.run",  # beside the job, so that the race removes it
        data=[job.rows[n] for n in order],
        eval_data=[{"question": "1 + 1?", "answer": "2"}],
        rewards=None if job.teacher else reward,
        callbacks=[report],
    )


if __name__ == "__main__":
    main()
