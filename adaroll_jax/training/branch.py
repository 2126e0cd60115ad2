"""A run that starts from another's checkpoint. The other's folder is only read."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.migrations import current_name
from adaroll_jax.base.paths import resolved
from adaroll_jax.config.config import Config
from adaroll_jax.config.settings import Run
from adaroll_jax.data.demonstrations import Demonstrations
from adaroll_jax.data.reader import ROWS_VERSION
from adaroll_jax.data.sources import Source
from adaroll_jax.grpo.optimizer import (
    has_schedule,
    reaches_zero,
    with_hyperparameters_of,
    with_schedule_count,
)
from adaroll_jax.grpo.settings import Optimizer
from adaroll_jax.model.network import Params
from adaroll_jax.runs.checkpoints import LAGGED, Checkpoints, RunState
from adaroll_jax.runs.folder import SCORING, Record, RunFolder
from adaroll_jax.runs.stored_model import find_run, saved_step
from adaroll_jax.training.origin import Origin, Start, file_digest
from adaroll_jax.training.trainer import Trainer
from adaroll_solver import Allocator
from adaroll_solver.allocation.protocol import OPENED, State

logger = logging.getLogger(__name__)

_OF_REWARDS = ("Data.reward", "Data.reward_weights", "Data.success", "Objective.overlong_tokens")


class Parent(Start):
    """The run and the step that `Run.start_from` and `Run.start_step` name."""

    def __init__(self, run: Run, own: RunFolder) -> None:
        assert run.start_from
        if (folder := find_run(run.start_from)) is None:
            raise InputError(f"Run.start_from {run.start_from!r} is not a run: it has no run.json")
        if resolved(own.path).is_relative_to(resolved(folder.path)):
            raise InputError(f"a branch needs a folder of its own, outside {folder.path}")
        self.folder, self.step = folder, saved_step(folder, run.start_step)
        super().__init__(folder)
        self.inherited = self.lineage.trained() if self.lineage else set()
        self.has_current_defaults, self._config = True, folder.config()
        begun = self._origin
        is_first = begun.run and not begun.fine_tunes and self.step == begun.step
        if is_first and self.step < saved_step(folder, None):  # as its own config.gin has it
            raise InputError(
                f"Step {self.step} is where {folder.path} began, so it has none of that run's "
                f"training. Set Run.start_step = None, or branch {begun.run} itself."
            )
        # Settings that the parent's release lacked ran at their defaults.
        self._record = folder.record()._replace(settings=self._config.bindings())

    def trainer(self, make: Callable[[Start], Trainer]) -> Trainer:
        """An earlier release's rules for rows serve only for the parent's own rows."""
        if self.rows_version == ROWS_VERSION or self.lineage is None:
            return make(self)
        learnt = self.learnt
        with contextlib.suppress(InputError):
            trainer = make(self)
            if self._has_rows_of(trainer) and not trainer.demonstrations:
                return trainer
        self.rows_version, self.learnt = ROWS_VERSION, learnt
        return make(self)

    def _has_rows_of(self, trainer: Trainer) -> bool:
        return self._record.data_fingerprint.startswith(trainer.rows_fingerprint())

    def demonstrations(
        self, config: Config, source: Source, read: Callable[[], Demonstrations]
    ) -> Demonstrations | None:
        """None if they and their settings are only the parent's again. Its file may be gone."""
        own, before = config.warm_start, self._config.warm_start
        is_inherited = isinstance(source, str) and source == before.source
        if is_inherited and not own.is_wanted:
            return None
        if dataclasses.replace(own, source=before.source) != before:
            return self._noted(read(), source)
        file, earlier_file = file_digest(source), self.learnt.get("file")
        is_same_source = file == earlier_file if file and earlier_file else is_inherited
        if is_same_source:
            return None
        # A parent of an earlier release has their fingerprint only at the end of its own.
        earlier_tokens = self.learnt.get("tokens", self._record.data_fingerprint)
        shown = self._noted(read(), source)
        return None if earlier_tokens.endswith(shown.fingerprint()) else shown

    def origin(
        self, config: Config, rows: list[str], allocator: Allocator, *, fine_tunes: bool
    ) -> Origin:
        """The epochs and the schedule each go on if they are unchanged, or else start here."""
        step, batch_size = self.step, self._config.allocation.batch_size
        origin = self._origin._replace(
            run=str(resolved(self.folder.path)), step=step, fine_tunes=fine_tunes
        )
        # Only an allocator that counts the questions that it opens has logged its epochs.
        logged = (row.get("epoch") for row in self.folder.metrics.rows() if row["step"] == step)
        epoch = next(logged, None)
        asked = origin.asked_by(step, batch_size) if epoch is None else round(epoch * len(rows))
        is_counted_alike = (epoch is not None) == allocator.counts_opened
        if self.lineage and self.lineage.rows != rows:
            origin, asked = origin._replace(rows_step=step, rows_asked=0), 0
        elif config.allocation.batch_size != batch_size or not is_counted_alike:
            origin = origin._replace(rows_step=step, rows_asked=asked)
        self._asked = asked

        config = origin.resolved(config, has_adapters=False, questions=len(rows))
        self._check_length(config, origin, asked / len(rows))
        is_same = _schedule(config.optimizer) == _schedule(self._config.optimizer)
        reached = step
        if allocator.counts_opened and config.run.epochs:
            reached = math.floor(origin.plain_step(asked, config.allocation.batch_size))
        if is_same and not fine_tunes and not reaches_zero(config.optimizer, reached + 1):
            return origin
        if allocator.counts_opened:  # so that the new schedule is paced from here
            origin = origin._replace(rows_step=step, rows_asked=asked)
        return origin._replace(schedule_step=step)

    def _check_length(self, config: Config, origin: Origin, passes: float) -> None:
        """A branch needs no step if it fine-tunes, or records the rows that its parent did not."""
        run, least = config.run, self.step + bool(self.lineage and not origin.fine_tunes)
        is_long_enough = run.epochs > passes if run.epochs else run.steps >= least
        if is_long_enough or (run.epochs and least == self.step):
            return
        if not run.epochs:
            raise InputError(
                f"Run.steps = {run.steps} leaves no step to take, since a branch counts on from "
                f"step {self.step}, where it starts. Set Run.steps = {least} or more."
            )
        raise InputError(
            f"Run.epochs = {run.epochs:g} leaves no step to take, since {self.folder.path} has "
            f"made {passes:.3g} passes over these rows, and a branch counts on from "
            f"them. Set Run.epochs = {math.floor(passes) + 1}, for example."
        )

    def check(self, trainer: Trainer, now: Record) -> None:
        self.folder.check_base(trainer.model.description())
        source, earlier = (x.settings["Model.source"] for x in (now, self._record))
        if source != earlier and not self.folder.may_move_base(trainer.config):
            raise InputError(
                f"A branch takes its parent's weights, so Model.source must stay {earlier!r}"
            )
        if self.lineage is None and not self._has_rows_of(trainer):
            raise InputError(
                f"{self.folder.path} is from a release that did not record its rows. Branch it "
                "with the same rows first, and then branch that run with others."
            )
        alpha, earlier_alpha = (x.settings["Model.lora_alpha"] for x in (now, self._record))
        if trainer.model.network.lora and alpha != earlier_alpha:
            raise InputError("a branch keeps Model.lora_alpha, since that scales what was learnt")

    def rollouts(self, trainer: Trainer) -> int:
        """Those that were generated up to the branch. Every process reads them together."""
        with Checkpoints(self.folder.checkpoints, keep=None) as saved:
            estimate = self.step * trainer.collector.allocator.budget  # for an earlier release's
            spent = saved.notes(self.step).get("rollouts", estimate)
        run = trainer.config.run
        if 0 < run.rollouts <= spent and run.steps > self.step:
            raise InputError(
                f"Run.rollouts = {run.rollouts} leaves no step to take, since a branch counts on "
                f"from its parent's {spent}. Set Run.rollouts = {spent + run.rollouts}, for "
                f"another {run.rollouts}."
            )
        return spent

    def weights(self, trainer: Trainer) -> Params:
        with Checkpoints(self.folder.checkpoints, keep=None, base=trainer.model) as saved:
            return saved.weights(self.step, trainer.model.network)

    def state(self, trainer: Trainer, now: Record) -> RunState:
        """What the parent lacks, or holds in another form, starts as in a new run."""
        state = trainer.state_from(self.weights(trainer))
        with Checkpoints(self.folder.checkpoints, keep=None) as saved:
            kept = saved.parts(self.step, trainer.state_shapes())
        if self._differs(now, "optimizer", "Optimizer.name"):
            kept.pop("optimizer", None)
        elif "optimizer" in kept and not trainer.follows_schedule:
            kept["optimizer"] = with_hyperparameters_of(state.learner.optimizer, kept["optimizer"])
            if "optimizer" in now.edited_since(self._record):  # its own schedule starts here
                kept["optimizer"] = with_schedule_count(kept["optimizer"], 0, 0)
        kept["optimizer"] = self._optimizer(trainer, kept.get("optimizer"), state.learner.optimizer)
        allocator, lagged = kept.pop("allocator"), kept.pop(LAGGED, state.lagged_params)
        if self._differs(now, "allocator", "Allocation.strategy"):
            allocator = {}
        allocator = self._carried_over(allocator, trainer, now)
        if trainer.collector.allocator.counts_opened:
            # An earlier release logged no epochs, but its checkpoint has its place in the order.
            place = 0 if trainer.config.run.epochs else allocator[OPENED][0]
            allocator[OPENED] = np.array([max(self._asked, place)], np.int64)
        learner = state.learner._replace(**kept)
        return state._replace(learner=learner, allocator=allocator, lagged_params=lagged)

    def _optimizer(
        self, trainer: Trainer, kept: optax.OptState | None, fresh: optax.OptState
    ) -> optax.OptState:
        """The parent's state or a fresh one, at the branch's place in its schedule."""
        settings, steps = trainer.config.optimizer, self.step - trainer.origin.schedule_step
        updates = steps * settings.updates * settings.minibatches
        decays = settings.schedule != "constant"
        is_scheduled = trainer.follows_schedule and bool(decays or settings.warmup_steps)
        if is_scheduled and not steps and not has_schedule(fresh):
            kept = None  # its place in the schedule cannot be told from the rest of its state
        if kept is None:
            logger.warning("The earlier run's optimiser cannot go on, so this one starts afresh.")
            return (
                with_schedule_count(fresh, updates, updates) if is_scheduled and decays else fresh
            )
        # It may have made fewer updates than that, since it skips a gradient that is not finite.
        return with_schedule_count(kept, 0, updates) if is_scheduled else kept

    def _differs(self, now: Record, role: str, setting: str) -> bool:
        kinds = (
            current_name(x.objects[role]["name"]) if role in x.objects else x.settings[setting]
            for x in (self._record, now)
        )
        return len(set(kinds)) > 1

    def _carried_over(self, stored: State, trainer: Trainer, now: Record) -> State:
        """An array with an entry for each question follows the rows. Any other may hold their
        numbers, or the rewards' scale, so it is kept only if neither has changed.
        """
        collector, rows = trainer.collector, trainer.lineage.rows
        earlier = self.lineage.rows if self.lineage else rows
        if earlier == rows:
            new = old = list(range(len(rows)))
        else:
            place = {row: number for number, row in enumerate(earlier)}
            new = [number for number, row in enumerate(rows) if row in place]
            old = [place[rows[number]] for number in new]
        one_more = dataclasses.replace(collector.questions, size=len(rows) + 1, prompt_tokens=1.0)
        larger, state = collector.allocator.init(one_more), dict(collector.initial_state)
        is_same = earlier == rows and not self._has_other_rewards(now)
        for name in state.keys() & stored.keys():
            fresh, given = state[name], np.asarray(stored[name], state[name].dtype)
            of_rows = np.not_equal(larger[name].shape, fresh.shape)
            if given.shape != tuple(np.where(of_rows, len(earlier), fresh.shape)):
                continue
            if is_same:
                state[name] = given
            elif of_rows.sum() == 1:
                axis, state[name] = int(of_rows.argmax()), fresh.copy()
                state[name].swapaxes(0, axis)[new] = given.swapaxes(0, axis)[old]
        return state

    def _has_other_rewards(self, now: Record) -> bool:
        before = self._record
        roles = [*before.objects.keys() ^ now.objects.keys(), *now.edited_since(before)]
        settings = [name for name in _OF_REWARDS if before.settings[name] != now.settings[name]]
        return any(role.startswith(SCORING) for role in roles) or bool(settings)


def _schedule(settings: Optimizer) -> tuple[Any, ...]:
    """All that shapes the rate over the steps. A new peak only scales it."""
    rise = (settings.name, settings.warmup_steps, settings.updates, settings.minibatches)
    decay = (settings.schedule, settings.decay_steps, settings.final_rate_ratio)
    return rise if settings.schedule == "constant" else rise + decay
