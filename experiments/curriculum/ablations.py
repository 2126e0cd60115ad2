"""The curriculum without its baseline. Its other parts can be taken out by a setting."""

from adaroll_solver import Feedback, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation.curriculum import CurriculumAllocator
from adaroll_solver.allocation.protocol import State


class MeanBaseline(CurriculumAllocator):
    """The baseline is the mean reward of the step's other rollouts."""

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        state, feedback = super().update(state, questions, tally, outcomes)
        others = (outcomes.reward.sum() - outcomes.reward) / (len(outcomes.reward) - 1)
        return state, Feedback(others, metrics={"accuracy": feedback.metrics["accuracy"]})
