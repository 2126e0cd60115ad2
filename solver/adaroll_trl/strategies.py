"""The allocators, fitted to TRL: which rows a step asks, and what their advantages are."""

import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOConfig

from adaroll_solver import Allocator, Feedback, Outcomes, TrainingSet
from adaroll_solver.allocation.adaroll import AdaRoll
from adaroll_solver.allocation.auto import GRADED, Auto
from adaroll_solver.allocation.curriculum import CurriculumAllocator
from adaroll_solver.allocation.driver import AllocatorStep, initial_state
from adaroll_solver.allocation.recent import Recent
from adaroll_solver.allocation.until_solved import UntilSolved
from adaroll_solver.errors import InputError, check_name
from adaroll_trl.replies import Replies
from adaroll_trl.rewards import StepRewards

logger = logging.getLogger(__name__)

Row = dict[str, Any]
FINGERPRINTED_ROWS = 256
LOSSES_BY_OWN_LENGTH = ("grpo", "sapo")


class Strategy:
    """An allocator and its state. A step calls `plan`, `rows` and, after sampling, `finish`.

    By default its own rows replace TRL's batch, and the advantage is reward − baseline.
    """

    name: ClassVar[str]
    allocator_class: ClassVar[type[Allocator]]
    settings: ClassVar[tuple[str, ...]]  # the allocator's arguments that `strategy_kwargs` may hold
    defaults: ClassVar[dict[str, Any]] = {}  # where they differ from the allocator's
    chooses_rows = True
    reads_replies = False  # whether `finish` needs the real lengths and log-probabilities

    def __init__(
        self, args: GRPOConfig, dataset: Any, given: Mapping[str, Any], obstacle: str
    ) -> None:
        for setting in given:
            check_name(f"a key of strategy_kwargs for {self.name!r}", setting, self.settings)
        self._args, self._dataset, self.given = args, dataset, given
        self.allocator = self.allocator_class(
            batch_size=args.generation_batch_size // args.num_generations,
            group_size=args.num_generations,
            **{**self.defaults, **given},
        )
        # A question that is not remembered is known only by its place in TRL's batch.
        size, self.fingerprint = self.allocator.batch_size, ""
        if obstacle:
            self.rule_out(obstacle)
        elif self.chooses_rows:
            size, self.fingerprint = len(dataset), _fingerprint(dataset)
        tokens = max((args.max_completion_length or 0) / 2, 1)
        self._questions = TrainingSet(size, args.seed, rollout_tokens=tokens)
        self._prepare()
        self.start_afresh()

    def rule_out(self, cause: str) -> None:
        """Meets something that needs TRL's own groups."""
        raise InputError(f"strategy={self.name!r} cannot be used, because {cause}.")

    def start_afresh(self) -> None:
        self.state, self.steps = initial_state(self.allocator, self._questions), 0

    def plan(self) -> AllocatorStep:
        return AllocatorStep(self.allocator, self.state, self._questions, self.steps + 1)

    def rows(self, step: AllocatorStep, batch: list[Row]) -> list[Row]:
        """Each group's row, given this process's part of TRL's own batch."""
        columns = self._dataset[step.tally.questions.tolist()]
        # TRL's rows have only the columns that remove_unused_columns has left.
        return [{name: columns[name][i] for name in batch[0]} for i in range(len(step.tally))]

    def finish(
        self, step: AllocatorStep, group_id: np.ndarray, rewards: StepRewards, replies: Replies
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Learns from the step. Returns each rollout's advantage [N], and figures for the log."""
        feedback, advantages = self._update(step, group_id, rewards, replies), rewards.total
        if feedback.baselines is None:
            return self._group_advantages(group_id, rewards), {}
        order = np.argsort(group_id, kind="stable")
        advantages[order] -= np.asarray(feedback.baselines)
        advantages[order] *= 1 if feedback.weights is None else feedback.weights
        if feedback.usual_tokens and self._args.loss_type in LOSSES_BY_OWN_LENGTH:
            advantages *= replies.tokens / feedback.usual_tokens  # cancels the loss's division
        return np.nan_to_num(advantages), _loggable(self._report(feedback))

    def _group_advantages(self, group_id: np.ndarray, rewards: StepRewards) -> np.ndarray:
        scale, aggregation = self._args.scale_rewards, self._args.multi_objective_aggregation
        return rewards.group_advantages(group_id, scale, aggregation)

    def _prepare(self) -> None:
        """Meets the options that only this strategy minds."""

    def _update(
        self, step: AllocatorStep, group_id: np.ndarray, rewards: StepRewards, replies: Replies
    ) -> Feedback:
        """The feedback's arrays are ordered by group."""
        order = np.argsort(group_id, kind="stable")
        columns = (group_id, rewards.success, rewards.total, replies.tokens)
        logprobs = None if replies.logprobs is None else replies.logprobs[order]
        outcomes = Outcomes._make([*(x[order] for x in columns), logprobs, rewards.is_graded])
        self.state, feedback = step.finish(outcomes)
        self.steps += 1
        return feedback

    def _report(self, feedback: Feedback) -> Mapping[str, Any]:
        if not self.reads_replies:
            return feedback.metrics
        return {**feedback.metrics, "free_entropy": Recent.of(self.state).free_entropy}


class UntilSolvedStrategy(Strategy):
    """Asks the rows of a shuffled order of its own, each until it is solved."""

    name, allocator_class, settings = "until_solved", UntilSolved, ("waves", "give_up_after")
    # TRL computes the prompt for every rollout, so more waves would share nothing.
    defaults: ClassVar[dict[str, Any]] = {"waves": 1}
    reads_replies = True

    def _report(self, feedback: Feedback) -> Mapping[str, Any]:
        return {**super()._report(feedback), "until_solved": 1}


class AutoStrategy(Strategy):
    """The default rule, or `GRPOTrainer` itself where the rule cannot act."""

    name, allocator_class, settings = "auto", Auto, ()
    reads_replies = True
    _obstacle = ""

    def __init__(
        self, args: GRPOConfig, dataset: Any, given: Mapping[str, Any], obstacle: str
    ) -> None:
        if "waves" in given:
            logger.warning('waves has no effect with strategy="auto", whose step is one wave.')
        super().__init__(args, dataset, {k: x for k, x in given.items() if k != "waves"}, obstacle)

    @property
    def why_plain(self) -> str:
        """Why the rest of the run is `GRPOTrainer`'s; empty if it is not."""
        return self._obstacle or (GRADED if self.state["is_graded"][0] else "")

    def rule_out(self, cause: str) -> None:
        self._obstacle = self._obstacle or cause

    def watch(self, rewards: StepRewards) -> dict[str, float]:
        """Sees a step of TRL's own, and returns figures for the log."""
        self.state = self.state | {"is_graded": self.state["is_graded"] | rewards.is_graded}
        self.steps += 1
        sizes = {"questions": self.allocator.batch_size, "largest_group": self.allocator.group_size}
        return _loggable(sizes)


class CurriculumStrategy(Strategy):
    """Asks the rows that its beliefs choose, and takes the baselines from them."""

    name, allocator_class, settings = "curriculum", CurriculumAllocator, ("focus",)
    allocator: CurriculumAllocator

    def _prepare(self) -> None:
        if self._args.scale_rewards == "group":  # TRL's default, and so it cannot be refused
            logger.warning(
                "The curriculum's groups are mostly single rollouts, so advantages are not divided "
                'by a standard deviation. Set scale_rewards="none" to say that you expect this.'
            )
        if not self._args.shuffle_dataset:
            logger.warning("The curriculum chooses its own order, despite shuffle_dataset=False.")


class AdaRollStrategy(Strategy):
    """Keeps TRL's questions and its formula for the advantage, and changes the groups' sizes."""

    name, allocator_class = "adaroll", AdaRoll
    settings = (
        *("min_group", "max_group", "waves", "utility", "prior", "block_size"),
        *("refit_every", "refit_window"),
    )
    chooses_rows = False
    allocator: AdaRoll

    def rows(self, step: AllocatorStep, batch: list[Row]) -> list[Row]:
        return gather_object(batch)[:: self.allocator.group_size]

    def finish(
        self, step: AllocatorStep, group_id: np.ndarray, rewards: StepRewards, replies: Replies
    ) -> tuple[np.ndarray, dict[str, float]]:
        self._update(step, group_id, rewards, replies)
        advantages = self._group_advantages(group_id, rewards)
        # Each question counts the same, as in GRPO. A positive factor on an advantage is a factor
        # on its rollout's term in each of TRL's losses.
        advantages *= self.allocator.group_size / step.tally.sizes[group_id]
        return advantages, {"frac_reward_zero_std": rewards.share_without_spread(group_id)}

    def _prepare(self) -> None:
        if self._args.scale_rewards not in ("group", "batch", "none"):
            raise InputError(f"scale_rewards cannot be {self._args.scale_rewards!r}")
        policy = self.allocator.policy
        if policy.min_group < 1:
            raise InputError("min_group must be 1 or more, so that each of TRL's rows is asked")
        if policy.method == "uniform" and policy.exact:  # no reward could change a choice
            self.allocator.max_in_flight = self.allocator.budget


STRATEGIES: dict[str, type[Strategy]] = {
    x.name: x for x in (AutoStrategy, UntilSolvedStrategy, CurriculumStrategy, AdaRollStrategy)
}


def _loggable(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {f"adaroll/{name}": x for name, x in metrics.items() if isinstance(x, int | float)}


def _fingerprint(dataset: Dataset) -> str:
    """Of the size, and of evenly spaced prompts. Reading every row could mean decoding images."""
    places = np.unique(np.linspace(0, len(dataset) - 1, FINGERPRINTED_ROWS).astype(int))
    prompts = dataset[places.tolist()].get("prompt")
    text = json.dumps([len(dataset), prompts], default=lambda x: type(x).__name__)
    return hashlib.sha256(text.encode()).hexdigest()
