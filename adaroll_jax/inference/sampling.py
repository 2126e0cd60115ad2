"""Sampling from a model outside a run, for Python and the commands alike."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.progress import CUT_OFF_WARNING, Progress
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.config.config import Config
from adaroll_jax.data.task import Task
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.rewards.protocol import TrainerState
from adaroll_jax.rewards.weighted import Rewards
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.sampling.sampler import Sampler

logger = logging.getLogger(__name__)

MOST_SAMPLES = 4096


class TaskSampler:
    """Gives each question of a task `samples` scored rollouts. Making one checks every input."""

    def __init__(
        self,
        model: BaseModel,
        config: Config,
        task: Task,
        rewards: Rewards | None,
        samples: int,
        *,
        greedy: bool = False,
        reuse: Reuse | None = None,
    ) -> None:
        if not (isinstance(samples, int | np.integer) and 1 <= samples <= MOST_SAMPLES):
            raise InputError(f"samples must be from 1 to {MOST_SAMPLES}, not {samples!r}")
        self.task, self.samples = task, int(samples)
        self._model, self._rewards, self._seed = model, rewards, config.run.seed
        # A batch ends with its slots emptying, so it should hold several pools' worth.
        slots = min(config.sampling.slots, len(task) * self.samples)
        batch_size = max(config.allocation.batch_size, min(4 * slots // self.samples, slots))
        self._batch_size = min(batch_size, len(task))
        settings, reuse = dataclasses.replace(config.sampling, slots=slots), reuse or Reuse()
        self.sampler = Sampler(
            model, settings, config.data, task.prompts, rewards, reuse, 0 if greedy else None
        )
        self.sampler.trainer_state = TrainerState(config.run.steps, max(config.run.steps, 1))
        self.faults: dict[str, float] = {}  # known once all the batches are in

    def batches(self, *, until_success: bool = False) -> Iterator[Rollouts]:
        total = cut_off = ungraded = late = 0
        with Progress() as progress, self._rewards or contextlib.nullcontext():
            for batch in self.sampler.sample_each(
                self._model.load_params(),
                self.task,
                self.samples,
                batch_size=self._batch_size,
                seed=self._seed,
                progress=progress,
                until_success=until_success,
            ):
                total += len(batch.stopped)
                cut_off += int((~batch.stopped).sum())
                ungraded += int(np.isnan(batch.scores.reward).sum())
                late += int(batch.scores.timed_out.sum())
                yield batch
        self.faults = {"cut_off": cut_off / total, "ungraded": ungraded, "grading_timeouts": late}

    def warn_of_faults(self) -> None:
        cut_off, ungraded, late = self.faults.values()
        if cut_off >= CUT_OFF_WARNING:
            logger.warning("The limit on new tokens cut off %.0f%% of the rollouts.", 100 * cut_off)
        if ungraded or late:
            logger.warning("%d rollouts had no grade, and %d passed the deadline.", ungraded, late)
