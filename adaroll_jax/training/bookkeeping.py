"""All that a run does between its steps: log, evaluate, call back, save, and recover."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from adaroll_jax.base import hosts
from adaroll_jax.base.errors import InputError
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.signals import Preempted
from adaroll_jax.rewards.calls import awaited
from adaroll_jax.runs.checkpoints import Checkpoints, RunState
from adaroll_jax.runs.journal import Journal, Snapshot
from adaroll_jax.runs.logs import Row, best_evaluations, missing_steps
from adaroll_jax.sampling.scheduler import Rollouts
from adaroll_jax.training.callbacks import Step
from adaroll_jax.training.diagnostics import Diagnostics
from adaroll_jax.training.health import check_learning
from adaroll_jax.training.trackers import Tracker
from adaroll_jax.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Bookkeeper:
    """Making one reads the latest checkpoint and the logs up to it, and writes nothing.

    Attributes:
        state: that of the last whole step. It holds only shapes until `has_state`.
    """

    def __init__(
        self, trainer: Trainer, journal: Journal, checkpoints: Checkpoints, progress: Progress
    ) -> None:
        self._trainer, self.journal, self._checkpoints = trainer, journal, checkpoints
        self._progress, self._run = progress, trainer.config.run
        self._callbacks: Sequence[Callable[[Step], Any]] = ()
        restored = checkpoints.restore(trainer.state_shapes())
        self.state, self.has_state = restored or trainer.state_shapes(), restored is not None
        step = self.state.step
        metrics, evaluations = journal.rows(step)
        # The last line and its "_snapshot", if a log failed and only the checkpoint holds them.
        self._unlogged: Row | None = None
        notes = checkpoints.notes(step) if restored else {}
        is_logged = step in (row["step"] for row in metrics[-1:])
        if step > journal.first_step and not is_logged:
            self._unlogged = notes.get("unlogged")
            metrics += filter(None, [self._unlogged])
        gap = missing_steps(metrics, step, min(journal.first_step, step))
        if gap and hosts.is_leader():
            logger.warning("metrics.jsonl has lost steps %s. The run goes on after them.", gap)
        if self.state.rollouts is None:  # so the log must tell
            lost = (step - len(metrics)) * trainer.collector.allocator.budget
            logged = sum(sum(row["group_sizes"]) for row in metrics)
            self.state = self.state._replace(rollouts=logged + lost)
        self._evaluations = evaluations if restored else []
        self._lost_best = [x for x in notes.get("best", []) if x not in evaluations]
        self._snapshot: Snapshot | None = None  # of the latest step
        self._diagnostics = Diagnostics(trainer.collector, metrics)
        self._metrics, self._logged_before = metrics, len(metrics)
        self._is_stopping, self._is_saving = notes.get("stopped_within") == self._limits, False

    @property
    def _limits(self) -> list[int]:
        """A run that a callback has stopped stays finished until one of these changes."""
        return [self._run.steps, self._run.rollouts]

    def has_spent_rollouts(self) -> bool:
        return 0 < self._run.rollouts <= (self.state.rollouts or 0)

    def is_last(self) -> bool:
        return self._is_stopping or self.has_spent_rollouts() or self.state.step >= self._run.steps

    def is_finished(self) -> bool:
        """A signal can save the last step in the middle of its evaluation."""
        has_more_to_log = self._evaluation_is_due() or self._unlogged
        return self.has_state and self.is_last() and not has_more_to_log

    def begin(self, state: RunState, callbacks: Sequence[Callable[[Step], Any]]) -> None:
        """Makes up for what was left undone when `state` was saved. The leader runs `callbacks`."""
        # Weights that came from a folder are saved at once, so that the run no longer needs it.
        self._must_save = not self.has_state and self.journal.starts_from_checkpoint()
        self.state, self.has_state, self._callbacks = state, True, callbacks
        if self._unlogged:
            snapshot = self._unlogged.pop("_snapshot", None)
            self._log_step(self._unlogged, snapshot, again=True)
        for evaluation in self._lost_best:  # with eval.jsonl, so that it is found again
            if all(row["step"] < evaluation["step"] for row in self._evaluations):
                self.journal.log_evaluation(evaluation, [])
                self._evaluations.append(evaluation)
        self._store_never_solved()  # the stored list may be of a step that is now dropped
        self._evaluate_and_save({}, None)

    def log(self, state: RunState, metrics: Row, rollouts: Rollouts) -> None:
        self.state, self._snapshot = state, self._diagnostics.observe(state, metrics, rollouts)
        self._log_step(metrics, self._snapshot)

    def end_step(self, metrics: Row, rollouts: Rollouts) -> None:
        self._call_back("__call__", metrics, rollouts, self._snapshot)
        with self._saving():
            self._checkpoints.is_saving()  # which raises if that has failed
        self._metrics.append(metrics)
        if len(self._metrics) - self._logged_before >= self._run.max_failed_steps:
            check_learning(self._metrics, self._run.max_failed_steps)
        self._evaluate_and_save(metrics, rollouts)

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Defers signals, and saves the last whole step if one comes or anything fails."""
        signals = self._trainer.signals
        with signals.deferred():
            try:
                yield
            except BaseException as failure:
                if isinstance(failure, Preempted):  # first, as the machine may not outlast a save
                    for tracker in (x for x in self._callbacks if isinstance(x, Tracker)):
                        tracker.mark_preempting()
                if self._can_save_after(failure):
                    by = f" by {signals.stopped_by}" if signals.stopped_by else ""
                    with signals.shielded():
                        self._save_after(failure, f"Stopped{by}")
                elif isinstance(failure, KeyboardInterrupt):
                    self._say_what_is_saved()
                raise
            with signals.shielded():
                self._checkpoints.wait()

    def _say_what_is_saved(self) -> None:
        saved = self._checkpoints.steps()
        last = f"step {saved[-1]} is the last that was" if saved else "no step has been"
        self._progress.say(f"Interrupted, and {last} saved")

    def _can_save_after(self, failure: BaseException) -> bool:
        """Saving takes every process, so all must have had the failure."""
        signal = self._trainer.signals.stopped_by
        everywhere = signal or isinstance(failure, InputError) or hosts.is_shared(failure)
        consumed = any(x.is_deleted() for x in jax.tree.leaves(self.state.learner))
        # A run that fails before its first step stays free to start again with other settings.
        has_begun = signal or self.state.step
        return bool(everywhere and has_begun and not consumed and not self._is_saving)

    def _save_after(self, failure: BaseException, cause: str) -> None:
        """If this fails too, as on a full disk, the first failure is still the one to report."""
        with contextlib.suppress(OSError):
            self.journal.flush()
            self._store_never_solved()
        with contextlib.suppress(*[OSError] * isinstance(failure, OSError)):
            try:
                self._save()
                self._checkpoints.wait()
            except KeyboardInterrupt:
                self._say_what_is_saved()
                raise
            step = self.state.step
            self._progress.say(f"{cause}, with step {step} saved: the same command resumes")

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """A failure inside this is one of saving, which is then not tried again."""
        self._is_saving = True
        with self._trainer.signals.shielded():
            yield
        self._is_saving = False

    def _save(self) -> None:
        notes: Row = {"unlogged": self._unlogged, "best": self._best()}
        notes |= {"stopped_within": self._limits} if self._is_stopping else {}
        self._checkpoints.save(self.state, [row["step"] for row in self._best()], notes)

    def _log_step(self, metrics: Row, snapshot: Snapshot | None, *, again: bool = False) -> None:
        self._unlogged = metrics | {"_snapshot": snapshot}
        self.journal.log_step(metrics, snapshot, again=again)
        self._unlogged = None

    def _store_never_solved(self) -> None:
        self.journal.store_never_solved(self._diagnostics.never_solved(self.state.step))

    def _evaluate_and_save(self, metrics: Row, rollouts: Rollouts | None) -> None:
        step = self.state.step
        if self._evaluation_is_due():
            weights = self._trainer.handover.weights(self.state.learner)
            evaluation, samples = self._trainer.held_out.evaluate(weights, step, self._progress)
            if self.journal.reward_edits:
                evaluation["reward_edits"] = self.journal.reward_edits
            self.journal.log_evaluation(evaluation, samples)
            self._evaluations.append(evaluation)
            self._call_back("on_evaluation", metrics, rollouts)
        is_due = step and _is_multiple(step, self._run.checkpoint_every)
        is_due, self._must_save = is_due or self._must_save, False
        if is_due or self.is_last() or any(row["step"] == step for row in self._best()):
            self._store_never_solved()
            with self._saving():
                self.journal.flush()
                self._save()

    def _call_back(
        self, method: str, metrics: Row, rollouts: Rollouts | None, snapshot: Snapshot | None = None
    ) -> None:
        def call() -> bool:
            latest = copy.deepcopy(self._evaluations[-1]) if self._evaluations else None
            collector = self._trainer.collector
            step = Step(self.state.step, metrics, latest, snapshot, collector, rollouts)
            for callback in self._callbacks:
                awaited(functools.partial(getattr(callback, method, lambda _: None), step))
            return step.stopping

        self._is_stopping |= hosts.on_leader(call)

    def _best(self) -> list[Row]:
        return best_evaluations([*self._lost_best, *self._evaluations], self._run.keep_best)

    def _evaluation_is_due(self) -> bool:
        step, period = self.state.step, self._run.eval_every
        done = self._evaluations and self._evaluations[-1]["step"] == step
        is_an_end = self.is_last() or step == self.journal.first_step
        return not done and period > 0 and (is_an_end or _is_multiple(step, period))


def _is_multiple(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
