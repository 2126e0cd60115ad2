"""The reward that an agent returns, in place of a final answer."""

import math
from collections.abc import Sequence

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.rewards.maths import MathsGrader
from adaroll_jax.rewards.protocol import Grade, Pending, TrainerState, ready


class AgentReward:
    """If the agent returned text instead, the `grader` grades that, or else this gives no value."""

    takes_batches = blocks = False

    def __init__(self, grader: MathsGrader | None) -> None:
        self._grader = grader

    def start(self, rollouts: Sequence[Rollout], state: TrainerState) -> list[Pending]:
        return [self._grade(rollout, state) for rollout in rollouts]

    def _grade(self, rollout: Rollout, state: TrainerState) -> Pending:
        if not (self._grader and math.isnan(rollout.environment_reward)):
            return ready(Grade(rollout.environment_reward, False, rollout.environment_success))
        if not rollout.question.answer:
            raise InputError(
                f"The agent returned no number for {rollout.question.origin}, which has no final "
                "answer for the maths grader. Return the reward, or give the run a reward function."
            )
        return self._grader.start([rollout], state)[0]
