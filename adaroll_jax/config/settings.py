"""A run's length and schedule, and its supervised warm start."""

from dataclasses import dataclass

from adaroll_jax.checks import Settings


@dataclass(frozen=True, kw_only=True)
class Run(Settings):
    steps: int = 100
    seed: int = 0
    rollouts: int = 0  # also ends once this many have been generated; 0: no such limit
    checkpoint_every: int = 50  # the last step is always saved; 0: only that one
    keep_checkpoints: int = 2
    eval_every: int = 50  # besides step 0 and the last step; 0: never
    eval_samples: int = 8  # rollouts a held-out question
    profile_step: int = 0  # write a profiler trace of this step to profile/; 0: none
    tensorboard: bool = False  # also log to tensorboard/ in the run's folder
    wandb_project: str | None = None  # also log to this Weights & Biases project

    def check(self) -> None:
        self.require_at_least(
            0, "steps", "checkpoint_every", "eval_every", "profile_step", "rollouts"
        )
        self.require("wandb_project", self.wandb_project != "", "a project's name or None")
        self.require("seed", 0 <= self.seed < 2**32, "from 0 to 2^32 - 1")
        self.require_at_least(1, "keep_checkpoints")
        self.require("eval_samples", self.eval_samples >= 8, "8 or more, for pass@8")


@dataclass(frozen=True, kw_only=True)
class WarmStart(Settings):
    """Supervised steps on the training questions' answers, before step 0."""

    steps: int = 0  # at most
    until_accuracy: float = 1.0  # stops at this training accuracy, so that seeds start level
    batch_size: int = 64
    learning_rate: float = 3e-3

    def check(self) -> None:
        self.require_at_least(0, "steps", "learning_rate")
        self.require_at_least(1, "batch_size")
        self.require("until_accuracy", 0 < self.until_accuracy <= 1, "above 0 and at most 1")
