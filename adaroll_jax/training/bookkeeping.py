"""What fine-tuning and RL both do between their steps: save, and recover."""

import contextlib
from collections.abc import Iterator

import jax

from adaroll_jax.base import hosts
from adaroll_jax.base.errors import InputError
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.signals import Signals
from adaroll_jax.config.settings import Run
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.runs.checkpoints import Checkpoints, Notes, RunState
from adaroll_jax.runs.logs import Row


class Bookkeeper:
    """Making one reads the latest checkpoint, and writes nothing. A subclass keeps the logs.

    Attributes:
        state: that of the last whole step. It holds only shapes until `has_state`.
        notes: those that were stored with it.
    """

    title: str  # of the progress bar
    last_step: int

    def __init__(
        self,
        checkpoints: Checkpoints | None,
        shapes: RunState,
        run: Run,
        signals: Signals,
        progress: Progress,
    ) -> None:
        self._checkpoints, self._run, self._progress = checkpoints, run, progress
        restored = checkpoints and checkpoints.restore(shapes)
        self.state, self.has_state = restored or shapes, restored is not None
        self.notes = checkpoints.notes(self.state.step) if checkpoints and restored else {}
        self.signals, self._is_saving = signals, False

    def position(self) -> tuple[int, int]:
        """The steps that are done, and the last one as far as it is known."""
        return self.state.step, self.last_step

    def is_last(self) -> bool:
        done, total = self.position()
        return done >= total

    def begin(self, state: RunState) -> None:
        self.state, self.has_state = state, True

    def profiling(self, step: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def log(self, state: RunState, metrics: Row, rollouts: list[Rollout]) -> None:
        """Follows the update at once, since from then on `state` is the only whole one."""
        self.state = state

    def end_step(self, metrics: Row, rollouts: list[Rollout]) -> None:
        with self._saving():
            if self._checkpoints:
                self._checkpoints.is_saving()  # which raises if that has failed

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Defers signals, and saves the last whole step if one comes or anything fails."""
        signals = self.signals
        with signals.deferred():
            try:
                yield
            except BaseException as failure:
                self._notice(failure)
                if self._can_save_after(failure):
                    by = f" by {signals.stopped_by}" if signals.stopped_by else ""
                    with signals.shielded():
                        self._save_after(failure, f"Stopped{by}")
                elif isinstance(failure, KeyboardInterrupt):
                    self._say_what_is_saved()
                raise
            with signals.shielded():
                self._wait()

    def _notice(self, failure: BaseException) -> None:
        """Comes before the save, which the machine may not outlast."""

    def _flush(self) -> None:
        """Before a checkpoint, so that no line of its steps can be missing from the logs."""

    def _to_store(self) -> tuple[list[int], Notes]:
        """The earlier steps whose checkpoints must be kept, and the notes for this one."""
        raise NotImplementedError

    def _checkpoint_is_due(self) -> bool:
        step, period = self.state.step, self._run.checkpoint_every
        return self.is_last() or bool(step and period and step % period == 0)

    def _checkpoint(self) -> None:
        self._flush()
        with self._saving():
            self._save()

    def _save(self) -> None:
        if self._checkpoints:
            self._checkpoints.save(self.state, *self._to_store())

    def _wait(self) -> None:
        if self._checkpoints:
            self._checkpoints.wait()

    def _say_what_is_saved(self) -> None:
        saved = self._checkpoints.steps() if self._checkpoints else []
        last = f"step {saved[-1]} is the last that was" if saved else "no step has been"
        self._progress.say(f"Interrupted, and {last} saved")

    def _can_save_after(self, failure: BaseException) -> bool:
        """Saving takes every process, so all must have had the failure."""
        signal = self.signals.stopped_by
        everywhere = signal or isinstance(failure, InputError) or hosts.is_shared(failure)
        consumed = any(x.is_deleted() for x in jax.tree.leaves(self.state.learner))
        # A run that fails before its first step stays free to start again with other settings.
        has_begun = signal or self.state.step
        is_possible = self._checkpoints and not consumed and not self._is_saving
        return bool(everywhere and has_begun and is_possible)

    def _save_after(self, failure: BaseException, cause: str) -> None:
        """If this fails too, as on a full disk, the first failure is still the one to report."""
        with contextlib.suppress(OSError):
            self._flush()
        with contextlib.suppress(*[OSError] * isinstance(failure, OSError)):
            try:
                self._save()
                self._wait()
            except KeyboardInterrupt:
                self._say_what_is_saved()
                raise
            step = self.state.step
            self._progress.say(f"{cause}, with step {step} saved: the same command resumes")

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """A failure inside this is one of saving, which is then not tried again."""
        self._is_saving = True
        with self.signals.shielded():
            yield
        self._is_saving = False
