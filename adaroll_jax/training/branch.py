"""A run that starts from another's checkpoint. The other's folder is only read."""

import dataclasses
import logging
from typing import Any

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.migrations import current_name
from adaroll_jax.base.paths import resolved
from adaroll_jax.config.settings import Run
from adaroll_jax.runs.checkpoints import Checkpoints, RunState
from adaroll_jax.runs.folder import SCORING, Record, RunFolder
from adaroll_jax.runs.lineage import Lineage
from adaroll_jax.runs.stored_model import find_run, saved_step
from adaroll_jax.training.trainer import Trainer
from adaroll_solver.allocation.protocol import State

logger = logging.getLogger(__name__)

_OF_REWARDS = ("Data.reward", "Data.reward_weights", "Data.success", "Objective.overlong_tokens")


class Parent:
    """The run and the step that `Run.start_from` and `Run.start_step` name."""

    def __init__(self, run: Run, own: RunFolder) -> None:
        assert run.start_from
        if (folder := find_run(run.start_from)) is None:
            raise InputError(f"Run.start_from {run.start_from!r} is not a run: it has no run.json")
        if resolved(own.path).is_relative_to(resolved(folder.path)):
            raise InputError(f"a branch needs a folder of its own, outside {folder.path}")
        self.folder, self.step = folder, saved_step(folder, run.start_step)
        self.lineage, self._record = Lineage.read(folder.lineage), folder.record()

    def origin(self) -> dict[str, Any]:
        return {"run": str(resolved(self.folder.path)), "step": self.step}

    def check(self, trainer: Trainer, now: Record) -> None:
        self.folder.check_base(trainer.model.description())
        if trainer.config.run.steps < self.step:
            raise InputError(
                f"Run.steps = {trainer.config.run.steps} must be at least {self.step}, since a "
                "branch counts on from the step that it starts at"
            )
        has_same_rows = self._record.data_fingerprint.startswith(trainer.rows_fingerprint())
        if self.lineage is None and not has_same_rows:
            raise InputError(
                f"{self.folder.path} is from a release that did not record its rows. Branch it "
                "with the same rows first, and then branch that run with others."
            )
        alpha, earlier_alpha = (x.settings["Model.lora_alpha"] for x in (now, self._record))
        if trainer.model.network.lora and alpha != earlier_alpha:
            raise InputError("a branch keeps Model.lora_alpha, since that scales what was learnt")

    def state(self, trainer: Trainer, now: Record) -> RunState:
        """What the parent lacks, or holds in another form, starts as in a new run."""
        with Checkpoints(self.folder.checkpoints, keep=None, base=trainer.model) as saved:
            state = trainer.state_from(saved.weights(self.step, trainer.model.network))
            kept = saved.parts(self.step, trainer.state_shapes())
            estimate = self.step * trainer.collector.allocator.budget  # for an earlier release's
            rollouts = saved.notes(self.step).get("rollouts", estimate)
        if "optimizer" not in kept or self._differs(now, "optimizer", "Optimizer.name"):
            logger.warning("The optimiser differs from the earlier run's, so it starts afresh.")
            kept.pop("optimizer", None)
        allocator, behind = kept.pop("allocator"), kept.pop("behind", state.behind)
        if self._differs(now, "allocator", "Allocation.strategy"):
            allocator = {}
        allocator = self._carried_over(allocator, trainer, now)
        return RunState(self.step, state.learner._replace(**kept), allocator, rollouts, behind)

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
        settings = [name for name in _OF_REWARDS if before.settings.get(name) != now.settings[name]]
        return any(role.startswith(SCORING) for role in roles) or bool(settings)
