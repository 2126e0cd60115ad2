"""What RL does between its steps, besides saving: log, evaluate and call back."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from adaroll_jax.base import hosts
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.signals import Preempted
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.rewards.calls import awaited
from adaroll_jax.runs.checkpoints import Checkpoints, Notes, RunState
from adaroll_jax.runs.journal import Journal, Snapshot
from adaroll_jax.runs.logs import Row, best_evaluations, missing_steps
from adaroll_jax.training.bookkeeping import Bookkeeper
from adaroll_jax.training.callbacks import Step
from adaroll_jax.training.diagnostics import Diagnostics
from adaroll_jax.training.health import check_learning
from adaroll_jax.training.trackers import Tracker
from adaroll_jax.training.trainer import Trainer

logger = logging.getLogger(__name__)


class RunBooks(Bookkeeper):
    """Making one also reads the logs up to the checkpoint. The leader runs its `callbacks`."""

    title = "Training"

    def __init__(
        self, trainer: Trainer, journal: Journal, checkpoints: Checkpoints, progress: Progress
    ) -> None:
        run = trainer.config.run
        super().__init__(checkpoints, trainer.state_shapes(), run, trainer.signals, progress)
        self._trainer, self._journal = trainer, journal
        self.callbacks: Sequence[Callable[[Step], Any]] = ()
        step = self.state.step
        metrics, evaluations = journal.rows(step)
        # The last line and its "_snapshot", if a log failed and only the checkpoint holds them.
        self._unlogged: Row | None = None
        is_logged = step in (row["step"] for row in metrics[-1:])
        if step > journal.first_step and not is_logged:
            self._unlogged = self.notes.get("unlogged")
            metrics += filter(None, [self._unlogged])
        gap = missing_steps(metrics, step, min(journal.first_step, step))
        if gap and hosts.is_leader():
            logger.warning("metrics.jsonl has lost steps %s. The run goes on after them.", gap)
        if self.state.rollouts is None:  # so the log must tell
            lost = (step - len(metrics)) * trainer.collector.allocator.budget
            logged = sum(sum(row["group_sizes"]) for row in metrics)
            self.state = self.state._replace(rollouts=logged + lost)
        self._evaluations = evaluations if self.has_state else []
        self._lost_best = [x for x in self.notes.get("best", []) if x not in evaluations]
        self._snapshot: Snapshot | None = None  # of the latest step
        self._diagnostics = Diagnostics(
            trainer.training.questions, trainer.collector.allocator, metrics
        )
        self._metrics, self._logged_before = metrics, len(metrics)
        # A run that a callback has stopped stays finished until one of its limits changes.
        self._limits = [run.steps, run.rollouts]
        self._is_stopping = self.notes.get("stopped_within") == self._limits

    def has_spent_rollouts(self) -> bool:
        return 0 < self._run.rollouts <= (self.state.rollouts or 0)

    def position(self) -> tuple[int, int]:
        return self.state.step, self._trainer.collector.epochs.last_step(self.state)

    def is_last(self) -> bool:
        return self._is_stopping or self.has_spent_rollouts() or super().is_last()

    def is_finished(self) -> bool:
        """A signal can save the last step in the middle of its evaluation."""
        has_more_to_log = self._evaluation_is_due() or self._unlogged
        return self.has_state and self.is_last() and not has_more_to_log

    def begin(self, state: RunState) -> None:
        """Makes up for what was left undone when `state` was saved."""
        # Weights that came from a folder are saved at once, so that the run no longer needs it.
        must_save = not self.has_state and self._journal.starts_from_checkpoint()
        super().begin(state)
        if self._unlogged:
            snapshot = self._unlogged.pop("_snapshot", None)
            self._log_step(self._unlogged, snapshot, again=True)
        for evaluation in self._lost_best:  # with eval.jsonl, so that it is found again
            if all(row["step"] < evaluation["step"] for row in self._evaluations):
                self._journal.log_evaluation(evaluation, [])
                self._evaluations.append(evaluation)
        self._store_never_solved()  # the stored list may be of a step that is now dropped
        self._evaluate_and_save({}, [], must_save=must_save)

    def profiling(self, step: int) -> contextlib.AbstractContextManager[None]:
        return self._journal.profiling(step)

    def log(self, state: RunState, metrics: Row, rollouts: list[Rollout]) -> None:
        self.state, self._snapshot = state, self._diagnostics.observe(state, metrics, rollouts)
        self._log_step(metrics, self._snapshot)

    def end_step(self, metrics: Row, rollouts: list[Rollout]) -> None:
        self._call_back("__call__", metrics, rollouts, self._snapshot)
        super().end_step(metrics, rollouts)
        self._metrics.append(metrics)
        if len(self._metrics) - self._logged_before >= self._run.max_failed_steps:
            check_learning(self._metrics, self._run.max_failed_steps)
        self._evaluate_and_save(metrics, rollouts)

    def _notice(self, failure: BaseException) -> None:
        if isinstance(failure, Preempted):
            for tracker in (x for x in self.callbacks if isinstance(x, Tracker)):
                tracker.mark_preempting()

    def _flush(self) -> None:
        self._journal.flush()
        self._store_never_solved()

    def _to_store(self) -> tuple[list[int], Notes]:
        best = self._best()
        notes: Notes = {"unlogged": self._unlogged, "best": best}
        notes |= {"stopped_within": self._limits} if self._is_stopping else {}
        return [row["step"] for row in best], notes

    def _log_step(self, metrics: Row, snapshot: Snapshot | None, *, again: bool = False) -> None:
        self._unlogged = metrics | {"_snapshot": snapshot}
        self._journal.log_step(metrics, snapshot, again=again)
        self._unlogged = None

    def _store_never_solved(self) -> None:
        self._journal.store_never_solved(self._diagnostics.never_solved(self.state.step))

    def _evaluate_and_save(
        self, metrics: Row, rollouts: list[Rollout], *, must_save: bool = False
    ) -> None:
        step = self.state.step
        if self._evaluation_is_due():
            evaluation, samples = self._trainer.evaluate(self.state, self._progress)
            if self._journal.reward_edits:
                evaluation["reward_edits"] = self._journal.reward_edits
            self._journal.log_evaluation(evaluation, samples)
            self._evaluations.append(evaluation)
            self._call_back("on_evaluation", metrics, rollouts)
        if must_save or self._checkpoint_is_due() or any(x["step"] == step for x in self._best()):
            self._checkpoint()

    def _call_back(
        self, method: str, metrics: Row, rollouts: list[Rollout], snapshot: Snapshot | None = None
    ) -> None:
        def call() -> bool:
            latest = copy.deepcopy(self._evaluations[-1]) if self._evaluations else None
            step = Step(self.state.step, metrics, latest, snapshot, rollouts)
            for callback in self.callbacks:
                awaited(functools.partial(getattr(callback, method, lambda _: None), step))
            return step.stopping

        self._is_stopping |= hosts.on_leader(call)

    def _best(self) -> list[Row]:
        return best_evaluations([*self._lost_best, *self._evaluations], self._run.keep_best)

    def _evaluation_is_due(self) -> bool:
        step, period = self.state.step, self._run.eval_every
        done = self._evaluations and self._evaluations[-1]["step"] == step
        is_an_end = self.is_last() or step == self._journal.first_step
        return not done and period > 0 and (is_an_end or step % period == 0)
