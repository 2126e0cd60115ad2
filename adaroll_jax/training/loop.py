"""The training loop."""

import collections
import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from adaroll_jax.base import hosts
from adaroll_jax.base.errors import InputError
from adaroll_jax.base.progress import Progress
from adaroll_jax.runs.checkpoints import Checkpoints
from adaroll_jax.runs.journal import Journal, Snapshot
from adaroll_jax.runs.logs import best_step, missing_steps
from adaroll_jax.runs.signals import DeferredSignals
from adaroll_jax.runs.state import State
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.training.callbacks import Step, Tracking
from adaroll_jax.training.compiling import CompileTimer
from adaroll_jax.training.diagnostics import Diagnostics, asked_questions
from adaroll_jax.training.health import check_learning
from adaroll_jax.training.trainer import Row, Trainer

logger = logging.getLogger(__name__)


class Loop:
    """Takes a run from its latest checkpoint to its end. Callbacks run on the leading process."""

    def __init__(
        self, trainer: Trainer, journal: Journal, checkpoints: Checkpoints, progress: Progress
    ) -> None:
        self._trainer, self._journal, self._checkpoints = trainer, journal, checkpoints
        self._progress, self._run = progress, trainer.config.run
        self._restored = checkpoints.restore(trainer.state_shapes())
        self.restored_step = self._restored.step if self._restored else None
        self.step = self.restored_step or 0
        metrics, evaluations = journal.rows(self.step)
        # The last line and its "_snapshot", if a log failed and only the checkpoint holds them.
        self._unlogged: Row | None = None
        if self._restored and self.step not in (row["step"] for row in metrics[-1:]):
            self._unlogged = checkpoints.unlogged(self.step)
            metrics += filter(None, [self._unlogged])
        if (gap := missing_steps(metrics, self.step)) and hosts.is_leader():
            logger.warning("metrics.jsonl has lost steps %s. The run goes on after them.", gap)
        if self._restored and self._restored.rollouts is None:  # so the log must tell
            lost = (self.step - len(metrics)) * trainer.allocator.budget
            logged = sum(sum(row["group_sizes"]) for row in metrics)
            self._restored = self._restored._replace(rollouts=logged + lost)
        self._generated = (self._restored and self._restored.rollouts) or 0
        self._evaluations = evaluations if self._restored else []
        self._diagnostics = Diagnostics(trainer, metrics)
        self._stopping = False

    def is_finished(self) -> bool:
        """A signal can save the last step in the middle of its evaluation."""
        has_more_to_log = self._evaluation_is_due() or self._unlogged
        return self.restored_step is not None and self._is_last() and not has_more_to_log

    def run(self, callbacks: Sequence[Callable[[Step], Any]]) -> None:
        self._callbacks = callbacks
        self._state: State = self._restored or self._trainer.initial_state(self._progress)
        self._restored = None
        with DeferredSignals(self._announce_preemption) as self._signals:
            for sampler in (self._trainer.sampler, self._trainer.held_out.sampler):
                sampler.between_refills = self._signals.stop_if_asked
            self._trainer.rewards.calls.interrupted = lambda: bool(self._signals.received)

            if self._unlogged:
                snapshot = self._unlogged.pop("_snapshot", None)
                self._log_step(self._unlogged, snapshot, again=True)
            self._store_never_solved()  # the stored list may be of a step that is now dropped
            self._evaluate_and_save({}, None)
            recent = collections.deque[Row](maxlen=self._run.max_failed_steps)
            steps = range(self.step + 1, self._run.steps + 1)
            for step in self._progress.track("Training", steps, self.step):
                if self._is_last():
                    break
                with self._saving_on_failure(), self._journal.profiling(step):
                    metrics, rollouts = self._take_step()
                    snapshot = self._diagnostics.observe(self._state, metrics, rollouts)
                self._log_step(metrics, snapshot)
                self._call_back("__call__", metrics, rollouts, snapshot)
                self._checkpoints.is_saving()  # which raises if that has failed
                recent.append(metrics)
                if len(recent) == recent.maxlen:
                    with self._saving_on_failure():
                        check_learning(list(recent))
                self._evaluate_and_save(metrics, rollouts)
            self._checkpoints.wait()

    def _take_step(self) -> tuple[Row, Rollouts]:
        with CompileTimer() as compiling:
            self._state, metrics, rollouts = self._trainer.step(self._state)
        self.step, self._generated = self._state.step, self._state.rollouts or 0
        added = {"compile_seconds": compiling.seconds, "question_ids": asked_questions(rollouts)}
        return metrics | added, rollouts

    def _log_step(self, metrics: Row, snapshot: Snapshot | None, *, again: bool = False) -> None:
        self._unlogged = metrics | {"_snapshot": snapshot}
        with self._saving_on_failure(shared=OSError):
            self._journal.log_step(metrics, snapshot, again=again)
        self._unlogged = None

    def _store_never_solved(self) -> None:
        self._journal.store_never_solved(self._diagnostics.never_solved(self.step))

    def _evaluate_and_save(self, metrics: Row, rollouts: Rollouts | None) -> None:
        if self._evaluation_is_due():
            with self._saving_on_failure():
                evaluation, samples = self._trainer.evaluate(self._state, self._progress)
            with self._saving_on_failure(shared=OSError):
                self._journal.log_evaluation(evaluation, samples)
            self._evaluations.append(evaluation)
            self._call_back("on_evaluation", metrics, rollouts)
        is_due = self.step and _is_multiple(self.step, self._run.checkpoint_every)
        if is_due or self._is_last() or self._best_step() == self.step:
            self._save()

    def _call_back(
        self, method: str, metrics: Row, rollouts: Rollouts | None, snapshot: Snapshot | None = None
    ) -> None:
        def call() -> bool:
            latest = self._evaluations[-1] if self._evaluations else None
            step = Step(self.step, metrics, latest, self._trainer, rollouts, snapshot)
            for callback in self._callbacks:
                getattr(callback, method, lambda _: None)(step)
            return step.stopping

        with self._saving_on_failure(shared=(Exception, SystemExit)):
            self._stopping |= hosts.on_leader(call)

    def _announce_preemption(self) -> None:
        """Comes before the save, which the machine may not outlast."""
        for callback in self._callbacks:
            if isinstance(callback, Tracking):
                callback.on_preemption()

    @contextlib.contextmanager
    def _saving_on_failure(self, shared: Any = InputError) -> Iterator[None]:
        """Saves the last whole step. Saving takes every process, so all must have the failure."""
        try:
            yield
        except BaseException as failure:
            signal = self._signals.stopped_by
            everywhere = signal or isinstance(failure, shared) or jax.process_count() == 1
            consumed = any(x.is_deleted() for x in jax.tree.leaves(self._state.learner))
            # A run that fails before its first step stays free to start again with other settings.
            if everywhere and not consumed and (signal or self.step):
                self._save_after(failure, f"Stopped by {signal}" if signal else "Stopped")
            raise

    def _save_after(self, failure: BaseException, cause: str) -> None:
        """If this fails too, as on a full disk, the first failure is still the one to report."""
        with contextlib.suppress(OSError):
            self._journal.flush()
            self._store_never_solved()
        with contextlib.suppress(*[OSError] * isinstance(failure, OSError)):
            self._checkpoints.save(self._state, self._best_step(), self._unlogged)
            self._checkpoints.wait()
            self._progress.say(f"{cause}, with step {self.step} saved: the same command resumes")

    def _save(self) -> None:
        self._journal.flush()
        with self._saving_on_failure(shared=OSError):
            self._store_never_solved()
        self._checkpoints.save(self._state, self._best_step())

    def _best_step(self) -> int | None:
        return best_step(self._evaluations, self._run.keep_best)

    def _evaluation_is_due(self) -> bool:
        done = self._evaluations and self._evaluations[-1]["step"] == self.step
        period = self._run.eval_every
        return not done and period > 0 and (self._is_last() or _is_multiple(self.step, period))

    def _is_last(self) -> bool:
        spent = 0 < self._run.rollouts <= self._generated
        return self._stopping or spent or self.step >= self._run.steps


def _is_multiple(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
