"""The one evaluation: of a run as it goes, of a model from Python, and of the commands."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.progress import CUT_OFF_WARNING, Progress
from adaroll_jax.base.randomness import Stream
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.config.settings import Run
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Params
from adaroll_jax.rewards.protocol import TrainerState
from adaroll_jax.rewards.scoring import Scores
from adaroll_jax.sampling.sampler import Plan, SampledBatch, Sampler, sizes_for
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.tasks.task import Task
from adaroll_solver import Tally

logger = logging.getLogger(__name__)

MOST_SAMPLES = 4096


@dataclasses.dataclass
class Evaluation:
    """Gives each question of a task `samples` scored rollouts, with seeds that never change."""

    sampler: Sampler
    task: Task
    samples: int
    batch_size: int  # questions
    seed: int

    def batches(
        self, params: Params, state: TrainerState, progress: Progress, until_success: bool = False
    ) -> Iterator[SampledBatch]:
        task, size = self.task, self.batch_size
        for start in progress.track("Evaluation", range(0, len(task), size)):
            tally = Tally(len(task))
            tally.open(np.arange(start, min(start + size, len(task))), self.samples)
            plan = Plan(tally, _as_planned, (self.seed, Stream.EVALUATION, start))
            if until_success:
                budget = size * self.samples
                plan = Plan(tally, _until_success, plan.seed, size, adaptive_budget=budget)
            yield self.sampler.sample(params, task, plan, state)


class StandaloneEvaluation(Evaluation):
    """One outside a run. Making it checks every input. `temperature` may be 0."""

    def __init__(
        self,
        model: BaseModel,
        task: Task,
        settings: Sampling,
        run: Run,
        *,
        samples: Any,
        temperature: float | None,
        batch_size: int,
        reuse: Reuse | None = None,
    ) -> None:
        if not (isinstance(samples, int | np.integer) and 1 <= samples <= MOST_SAMPLES):
            raise InputError(f"samples must be from 1 to {MOST_SAMPLES}, not {samples!r}")
        # A batch ends with its slots emptying, so it should fill them several times.
        sizes = sizes_for(model.network, settings, [task])
        sizes = sizes.with_slots(settings.slots, len(task) * int(samples))
        batch_size = max(batch_size, min(4 * sizes.slots // int(samples), sizes.slots))
        sampler = Sampler(model, settings, sizes, reuse or Reuse(), temperature=temperature)
        super().__init__(sampler, task, int(samples), min(batch_size, len(task)), run.seed)
        self._model, self._state = model, TrainerState(run.steps, max(run.steps, 1))
        self.faults: dict[str, float] = {}  # known once all the batches are in

    def run(self, *, until_success: bool = False) -> Iterator[SampledBatch]:
        total = cut_off = ungraded = late = failed = 0
        with Progress() as progress, contextlib.closing(self.task):
            params = self._model.load_params()
            for batch in self.batches(params, self._state, progress, until_success):
                total += len(batch.rollouts)
                cut_off += sum(rollout.cut_off for rollout in batch.rollouts)
                ungraded += int(np.isnan(batch.scores.reward).sum())
                late += int(batch.scores.timed_out.sum())
                failed += sum(bool(rollout.failure) for rollout in batch.rollouts)
                yield batch
        if failed:
            logger.warning("%d of the %d agents failed, and count as wrong.", failed, total)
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
