"""The default rule with one of its two halves taken out."""

import numpy as np

from adaroll_solver import Feedback, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation.auto import Auto
from adaroll_solver.allocation.protocol import State


class BaselineOnly(Auto):
    """Plain GRPO's equal groups, against the belief."""

    def sizes(
        self, state: State, questions: TrainingSet, step: int, asked: np.ndarray, spent: np.ndarray
    ) -> np.ndarray:
        return np.where(spent == 0, self.group_size, 0)


class AllocationOnly(Auto):
    """The rule's groups, against the step's mean reward, since a group may be one rollout."""

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        state, feedback = super().update(state, questions, tally, outcomes)
        same = np.ones(len(outcomes.reward))
        baselines = np.nanmean(outcomes.reward) * same
        return state, feedback._replace(baselines=baselines, weights=2 * same, chances=same)
