"""Until solved, and the default that chooses between it and plain GRPO, fitted to TRL."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from trl import GRPOConfig

from adaroll_solver import Allocator, Feedback, Tally
from adaroll_solver.allocation.auto import Auto
from adaroll_solver.allocation.recent import Recent
from adaroll_solver.allocation.until_solved import UntilSolved
from adaroll_trl.replies import Replies
from adaroll_trl.scores import Scores
from adaroll_trl.strategies import Row, Strategy, figures_of, fingerprint_of, rows_at

LOSSES_BY_OWN_LENGTH = ("grpo", "sapo")


class UntilSolvedStrategy(Strategy):
    """Replaces TRL's batch with a shuffled order of its own. The advantage is reward − baseline."""

    name = "until_solved"
    allocator_class: ClassVar[type[Allocator]] = UntilSolved
    settings: ClassVar[tuple[str, ...]] = ("waves", "give_up_after")

    def __init__(
        self, args: GRPOConfig, dataset: Any, given: Mapping[str, Any], obstacle: str = ""
    ) -> None:
        # TRL computes the prompt for every rollout, so more waves would share nothing.
        size, tokens = (
            0 if obstacle else len(dataset),
            max((args.max_completion_length or 0) / 2, 1),
        )
        super().__init__(args, size, {"waves": 1, **given}, tokens)
        self._dataset, self._by_own_length = dataset, args.loss_type in LOSSES_BY_OWN_LENGTH
        if obstacle:
            self.rule_out(obstacle)
        else:
            self.fingerprint = fingerprint_of(dataset)

    @property
    def reads_replies(self) -> bool:
        return True

    def plan(self, batch: list[Row]) -> tuple[Tally, list[Row]]:
        tally = self._plan(self.state)
        self.wave_size = self.allocator.in_charge(self._planned).max_in_flight
        return tally, rows_at(self._dataset, tally.questions, batch[0])

    def finish(
        self, tally: Tally, group_id: np.ndarray, scores: Scores, replies: Replies
    ) -> tuple[np.ndarray, dict[str, float]]:
        feedback = self._update(tally, group_id, scores, replies)
        advantages = scores.reward
        advantages[np.argsort(group_id, kind="stable")] -= np.asarray(feedback.baselines)
        if feedback.usual_tokens and self._by_own_length:
            advantages *= replies.tokens / feedback.usual_tokens  # cancels the loss's division
        return np.nan_to_num(advantages), self._report(feedback, replies, until_solved=True)

    def _report(
        self, feedback: Feedback, replies: Replies, *, until_solved: bool
    ) -> dict[str, float]:
        entropy = None if replies.logprobs is None else Recent.of(self.state).free_entropy
        own = {"until_solved": int(until_solved), "free_entropy": entropy}
        return figures_of({**feedback.metrics, **own})


class AutoStrategy(UntilSolvedStrategy):
    """Samples until solved when `Auto` says so. In the other steps it only watches TRL."""

    name, allocator_class, settings = "auto", Auto, ("waves",)
    allocator: Auto

    @property
    def follows_trl(self) -> bool:
        """Whether the next step is plain GRPO."""
        return not isinstance(self.allocator.in_charge(self.state), UntilSolved)

    @property
    def reads_replies(self) -> bool:
        return not (self.allocator.groups_needed or self.state["graded"][0])

    def rule_out(self, cause: str) -> None:
        self.allocator.groups_needed = self.allocator.groups_needed or cause

    def watch(self, scores: Scores, replies: Replies) -> dict[str, float]:
        """Learns from a step of TRL's own, and returns figures for the log."""
        group_size = self.allocator.group_size
        group_id = np.arange(len(replies.tokens)) // group_size
        if reason := self.allocator.groups_needed:
            feedback = Feedback(metrics={"allocator_reason": reason})
        else:
            feedback = self._update(self._plan(self.state), group_id, scores, replies)
        sizes = figures_of({"questions": int(group_id[-1]) + 1, "largest_group": group_size})
        return sizes | self._report(feedback, replies, until_solved=False)

    def _report(
        self, feedback: Feedback, replies: Replies, *, until_solved: bool
    ) -> dict[str, float]:
        rule = "samples each question until it is solved" if until_solved else "follows plain GRPO"
        self.explanation = f"{rule}, because {feedback.metrics['allocator_reason']}"
        return super()._report(feedback, replies, until_solved=until_solved)
