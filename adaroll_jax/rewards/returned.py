"""The reward that an agent returns, in place of a final answer."""

import math
from collections.abc import Sequence

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.rewards.maths import MathsGrader
from adaroll_jax.rewards.protocol import Grade, Pending, TrainerState, ready


class AgentReward:
    """If the agent returned text instead, the `grader` grades that, or else this gives no value.

    If the grader should `only_report`, it decides success, and the value is always 0.
    """

    takes_batches = blocks = False

    def __init__(self, grader: MathsGrader | None, *, only_report: bool) -> None:
        self._grader, self._only_report = grader, only_report
        self.has_answers = False  # whether any row has one. If so, the others are just ungraded.

    def start(self, rollouts: Sequence[Rollout], state: TrainerState) -> list[Pending]:
        return [self._grade(rollout, state) for rollout in rollouts]

    def _grade(self, rollout: Rollout, state: TrainerState) -> Pending:
        if not (self._grader and math.isnan(rollout.environment_reward)):
            return ready(Grade(rollout.environment_reward, False, rollout.environment_success))
        if not (self.has_answers or self._only_report):
            raise InputError(
                f"The agent returned no number for {rollout.question.origin}, which has no final "
                "answer for the maths grader. Return the reward, or give the run a reward function."
            )
        (graded,) = self._grader.start([rollout], state)
        if not (self._only_report and rollout.question.answer):
            return graded
        return Pending(lambda: _as_report(graded.wait()), graded.needs_algebra)


def _as_report(grade: Grade) -> Grade:
    return grade._replace(value=0.0, success=grade.value)
