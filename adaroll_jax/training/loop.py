"""The training loop."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from adaroll_jax import hosts
from adaroll_jax.checks import InputError
from adaroll_jax.config.config import Config
from adaroll_jax.progress import Progress
from adaroll_jax.runs.checkpoints import Checkpoints
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.journal import Journal
from adaroll_jax.runs.preemption import Preempted, deferred_sigterm
from adaroll_jax.tasks.reward import closing
from adaroll_jax.training.trainer import Trainer


@dataclass(frozen=True)
class Result:
    """The rows of a run's metrics.jsonl and eval.jsonl."""

    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]

    def __repr__(self) -> str:
        return f"Result({len(self.metrics)} steps, {len(self.evaluations)} evaluations)"


def train(config: Config, workdir: str | os.PathLike[str]) -> Result:
    """Trains up to `config.run.steps` in `workdir`, from its latest checkpoint if it has one.

    After `jax.distributed.initialize`, every process makes the same call.

    Raises:
        InputError: a `ValueError` for a setting, file or model that cannot be used.
        OSError: a log or a checkpoint could not be written.
        SystemExit: after SIGTERM, once the state is saved.
    """
    if not isinstance(config, Config):
        raise InputError(f"config must be a Config, not {config!r}")
    folder = hosts.together(lambda: RunFolder(workdir))
    trainer = hosts.together(lambda: Trainer(config))
    fingerprint = trainer.training.fingerprint() + trainer.held_out.fingerprint()

    with contextlib.ExitStack() as stack:
        stack.enter_context(closing(trainer.verifier))
        journal = Journal(folder, config, fingerprint, stack)
        progress = stack.enter_context(Progress())
        saved = stack.enter_context(Checkpoints(folder.checkpoints, config.run.keep_checkpoints))
        return _Loop(trainer, journal, saved, progress).run()


class _Loop:
    def __init__(
        self, trainer: Trainer, journal: Journal, checkpoints: Checkpoints, progress: Progress
    ) -> None:
        self._trainer, self._journal, self._checkpoints = trainer, journal, checkpoints
        self._progress, self._run = progress, trainer.config.run

    def run(self) -> Result:
        state = self._checkpoints.restore(self._trainer.state_shapes())
        step = state.step if state else 0
        earlier = Result(*self._journal.rows(step))
        self._generated = sum(sum(row["group_sizes"]) for row in earlier.metrics)
        # SIGTERM can save a state in the middle of its evaluation.
        evaluated = state is not None and any(row["step"] == step for row in earlier.evaluations)
        if state and self._is_last(step) and (evaluated or not self._run.eval_every):
            limit = "steps" if step >= self._run.steps else "rollouts"
            self._progress.say(f"Already at step {step}: raise Run.{limit} to go on")
            return earlier
        if state:
            self._progress.say(f"Resuming after step {step}")
        elif self._journal.rows(1)[0]:
            self._progress.say("There is no checkpoint to resume from: starting again")
        self._journal.begin(step if state else None)
        self._state = state or self._trainer.initial_state(self._progress)

        with deferred_sigterm() as stop_if_asked:
            self._trainer.generator.between_refills = stop_if_asked
            try:
                if not evaluated:
                    self._evaluate_and_save()
                self._train(stop_if_asked)
            except Preempted:
                self._save()
                self._checkpoints.wait()
                self._progress.say(
                    f"Stopped by SIGTERM, with step {self._state.step} saved: "
                    "the same command resumes"
                )
                raise
            self._checkpoints.wait()
        return Result(*self._journal.rows(self._state.step))

    def _train(self, stop_if_asked: Callable[[], None]) -> None:
        done = self._state.step
        for step in self._progress.track("Training", range(done + 1, self._run.steps + 1), done):
            if self._is_last(step - 1):
                break
            stop_if_asked()
            with self._journal.profiling(step):
                self._state, metrics = self._trainer.step(self._state)
            self._generated += sum(metrics["group_sizes"])
            self._journal.log_step(metrics)
            self._progress.show_step(metrics)
            hosts.together(self._checkpoints.raise_if_failed)
            self._evaluate_and_save()

    def _evaluate_and_save(self) -> None:
        step, run = self._state.step, self._run
        if run.eval_every and (self._is_last(step) or _is_multiple(step, run.eval_every)):
            evaluation, samples = self._trainer.evaluate(self._state, self._progress)
            self._journal.log_evaluation(evaluation, samples)
            self._progress.show_evaluation(evaluation)
        if self._is_last(step) or (step and _is_multiple(step, run.checkpoint_every)):
            self._save()

    def _save(self) -> None:
        self._journal.flush()
        self._checkpoints.save(self._state)

    def _is_last(self, step: int) -> bool:
        return step >= self._run.steps or 0 < self._run.rollouts <= self._generated


def _is_multiple(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
