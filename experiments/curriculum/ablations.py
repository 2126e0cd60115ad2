"""The curriculum with one part taken out. To take out its choice, set `Allocation.focus = 0`."""

import numpy as np

from adaroll_solver import Feedback, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation.curriculum import CurriculumAllocator
from adaroll_solver.allocation.protocol import State


class Singles(CurriculumAllocator):
    """A visit is one rollout, whatever the prompt costs."""

    def size_visits(
        self, state: State, spread: np.ndarray, prompt_tokens: np.ndarray
    ) -> np.ndarray:
        return np.ones(len(spread), np.int64)


class MeanBaseline(CurriculumAllocator):
    """The baseline is the mean reward of the step's other rollouts."""

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        state, feedback = super().update(state, questions, tally, outcomes)
        others = (outcomes.reward.sum() - outcomes.reward) / (len(outcomes.reward) - 1)
        return state, Feedback(others, metrics={"accuracy": feedback.metrics["accuracy"]})
