"""A run's length and schedule, and its supervised warm start."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from adaroll_jax.base.settings import AS_TUPLE, Name, Reference, Settings


def steps_for(rows: float, batch_size: int) -> int:
    """Those that ask at least so many rows. The rounding is because 1.1 * 100 is above 110."""
    return math.ceil(round(rows, 6) / batch_size)


@dataclass(frozen=True, kw_only=True)
class Run(Settings):
    """How long a run is, and when it is evaluated, saved and logged."""

    steps: NonNegativeInt = 100
    epochs: PositiveFloat | None = None  # in place of steps, at Allocation.batch_size rows a step
    start_from: Name | None = None  # the folder of a run to branch from
    start_step: NonNegativeInt | Literal["best"] | None = None  # its checkpoint; None: the latest
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    rollouts: NonNegativeInt = 0  # also ends once this many have been generated; 0: no such limit
    lag: Annotated[int, Field(ge=0, le=1)] = 0  # 1: sample each step while learning the one before
    max_failed_steps: PositiveInt = 10  # in a row, with no grade or no finite gradient
    checkpoint_every: NonNegativeInt = 50  # the last step is always saved; 0: only that one
    keep_checkpoints: PositiveInt = 2
    keep_best: Name | None = None  # also keep the checkpoint where this held-out figure is highest
    eval_every: NonNegativeInt = 50  # besides step 0 and the last step; 0: never
    eval_samples: PositiveInt = 8  # rollouts a held-out question
    eval_temperature: NonNegativeFloat | None = None  # 0 is greedy; None: as in training
    profile_step: NonNegativeInt = 0  # write a profiler trace of this step to profile/; 0: none
    tensorboard: bool = False  # also log to tensorboard/ in the run's folder
    wandb_project: Name | None = None  # also log to this Weights & Biases project
    callbacks: Annotated[tuple[Reference, ...], AS_TUPLE] = ()  # each is called after each step

    def check(self) -> None:
        if self.keep_best:
            self.require("eval_every", self.eval_every > 0, "above 0 for Run.keep_best")


@dataclass(frozen=True, kw_only=True)
class WarmStart(Settings):
    """Supervised steps before step 0, on demonstrations or else on the training rows' answers."""

    source: Name | None = None  # of the demonstrations, as Data.source takes it
    steps: NonNegativeInt = 0  # at most
    epochs: PositiveFloat | None = None  # in place of steps: passes over the demonstrations
    # It stops at this training accuracy, so that seeds start level.
    until_accuracy: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch_size: PositiveInt = 64
    learning_rate: NonNegativeFloat | None = None  # None: one that suits the model

    @property
    def is_wanted(self) -> bool:
        return bool(self.steps or self.epochs)
