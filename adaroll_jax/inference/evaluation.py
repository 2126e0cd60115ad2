"""The one evaluation: of a run as it goes, of a model from Python, and of the commands."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.progress import CUT_OFF_WARNING, Progress
from adaroll_jax.base.randomness import Stream, sampling_key
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.config.config import Config
from adaroll_jax.data.task import Task
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Params
from adaroll_jax.rewards.protocol import TrainerState
from adaroll_jax.rewards.scoring import Rewards, Scores
from adaroll_jax.sampling.sampler import Sampler
from adaroll_jax.sampling.scheduler import Rollouts
from adaroll_solver import Tally

logger = logging.getLogger(__name__)

MOST_SAMPLES = 4096


@dataclasses.dataclass
class Evaluation:
    """Gives each question of a task `samples` scored rollouts, with keys that never change."""

    sampler: Sampler
    task: Task
    samples: int
    batch_size: int  # questions
    seed: int

    def batches(
        self, params: Params, state: TrainerState, progress: Progress, until_success: bool = False
    ) -> Iterator[Rollouts]:
        task, size = self.task, self.batch_size
        for start in progress.track("Evaluation", range(0, len(task), size)):
            tally = Tally(len(task))
            tally.open(np.arange(start, min(start + size, len(task))), self.samples)
            yield self.sampler.sample(
                params,
                task,
                sampling_key(self.seed, Stream.EVALUATION, start),
                tally,
                _until_success if until_success else _as_planned,
                state=state,
                room=size,
                adaptive_budget=len(tally) * self.samples if until_success else 0,
            )


class StandaloneEvaluation(Evaluation):
    """One outside a run. Making it checks every input. `temperature` may be 0."""

    def __init__(
        self,
        model: BaseModel,
        config: Config,
        task: Task,
        rewards: Rewards | None,
        samples: Any,
        temperature: float | None,
        reuse: Reuse | None = None,
    ) -> None:
        if not (isinstance(samples, int | np.integer) and 1 <= samples <= MOST_SAMPLES):
            raise InputError(f"samples must be from 1 to {MOST_SAMPLES}, not {samples!r}")
        # A batch ends with its slots emptying, so it should hold several pools' worth.
        slots = min(config.sampling.slots, len(task) * int(samples))
        batch_size = max(config.allocation.batch_size, min(4 * slots // int(samples), slots))
        settings, reuse = dataclasses.replace(config.sampling, slots=slots), reuse or Reuse()
        sampler = Sampler(
            model, settings, config.data, [task], rewards, reuse, temperature=temperature
        )
        super().__init__(sampler, task, int(samples), min(batch_size, len(task)), config.run.seed)
        self._model, self._rewards = model, rewards or contextlib.nullcontext()
        self._state = TrainerState(config.run.steps, max(config.run.steps, 1))
        self.faults: dict[str, float] = {}  # known once all the batches are in

    def run(self, *, until_success: bool = False) -> Iterator[Rollouts]:
        total = cut_off = ungraded = late = 0
        with Progress() as progress, self._rewards:
            params = self._model.load_params()
            for batch in self.batches(params, self._state, progress, until_success):
                total += len(batch.stopped)
                cut_off += int((~batch.stopped).sum())
                ungraded += int(np.isnan(batch.scores.reward).sum())
                late += int(batch.scores.timed_out.sum())
                yield batch
        self.faults = {"cut_off": cut_off / total, "ungraded": ungraded, "grading_timeouts": late}

    def scores(self) -> Scores:
        scores = Scores.joined([batch.scores for batch in self.run()])
        self.warn_of_faults()
        return scores

    def warn_of_faults(self) -> None:
        cut_off, ungraded, late = self.faults.values()
        if cut_off >= CUT_OFF_WARNING:
            logger.warning("The limit on new tokens cut off %.0f%% of the rollouts.", 100 * cut_off)
        if ungraded or late:
            logger.warning("%d rollouts had no grade, and %d passed the deadline.", ungraded, late)


def _as_planned(tally: Tally, count: int) -> np.ndarray:
    return tally.fill(tally.planned, count)


def _until_success(tally: Tally, count: int) -> np.ndarray:
    """Fills the slots from the unsolved questions, the least tried first."""
    ahead = tally.sizes[:, None] + np.arange(count)
    group, rollout = np.nonzero((ahead < tally.planned[:, None]) & (tally.successes == 0)[:, None])
    return group[np.argsort(ahead[group, rollout], kind="stable")][:count]
