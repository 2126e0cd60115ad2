"""`Run.epochs` under an allocator that decides how many questions a step opens."""

import math
from typing import NamedTuple

from adaroll_jax.config.settings import Run, steps_for
from adaroll_jax.grpo.settings import Optimizer
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.training.origin import Origin
from adaroll_solver.allocation.protocol import OPENED


class Epochs(NamedTuple):
    """The run ends by the questions that it has opened, and its learning rate decays by them.

    `Run.steps` and `Optimizer.decay_steps` then hold what plain GRPO would take, at B a step.
    """

    counts_opened: bool  # or else the run goes by its steps
    run: Run
    optimizer: Optimizer
    batch_size: int  # B
    origin: Origin
    questions: int

    def last_step(self, state: RunState) -> int:
        """Until the last question is opened, it is an estimate from the pace so far."""
        run, origin = self.run, self.origin
        if not (self.counts_opened and run.epochs):
            return run.steps
        opened = int(state.allocator[OPENED][0])
        left = max(steps_for(run.epochs * self.questions, 1) - opened, 0)
        steps, pace = state.step - origin.rows_step, float(self.batch_size)
        if steps and opened > origin.rows_asked:
            pace = (opened - origin.rows_asked) / steps
        return state.step + math.ceil(left / pace)

    def schedule_count(self, state: RunState) -> int | None:
        """The next update's place in the schedule. None if the optimiser's own count holds."""
        settings, origin = self.optimizer, self.origin
        if not (self.counts_opened and self.run.epochs) or settings.schedule == "constant":
            return None
        updates = settings.updates * settings.minibatches
        if (state.step - origin.schedule_step) * updates < settings.warmup_steps:
            return None
        step = origin.plain_step(int(state.allocator[OPENED][0]), self.batch_size)
        return max(math.floor((step - origin.schedule_step) * updates), settings.warmup_steps)
