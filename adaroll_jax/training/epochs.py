"""`Run.epochs` under an allocator that decides how many questions a step opens."""

import math
from typing import NamedTuple

from adaroll_jax.config.config import Config
from adaroll_jax.config.settings import steps_for
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.training.origin import Origin
from adaroll_solver import Allocator
from adaroll_solver.allocation.protocol import OPENED


class Epochs(NamedTuple):
    """The run ends by the questions that it has opened, and its learning rate decays by them.

    `Run.steps` and `Optimizer.decay_steps` then hold what plain GRPO would take, at B a step.
    """

    allocator: Allocator
    config: Config
    origin: Origin
    questions: int

    def position(self, state: RunState) -> tuple[int, int] | None:
        """The questions opened, and those to open. None if the run's length is in steps."""
        if not (self.allocator.counts_opened and (epochs := self.config.run.epochs)):
            return None
        return int(state.allocator[OPENED][0]), steps_for(epochs * self.questions, 1)

    def schedule_count(self, state: RunState) -> int | None:
        """The next update's place in the schedule. None if the optimiser's own count holds."""
        settings, origin = self.config.optimizer, self.origin
        updates, position = settings.updates * settings.minibatches, self.position(state)
        is_warming_up = (state.step - origin.schedule_step) * updates < settings.warmup_steps
        if position is None or settings.schedule == "constant" or is_warming_up:
            return None
        steps = (position[0] - origin.rows_asked) / self.config.allocation.batch_size
        count = math.floor((origin.rows_step + steps - origin.schedule_step) * updates)
        return max(count, settings.warmup_steps)
