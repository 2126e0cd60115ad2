"""DAPO's dynamic sampling."""

import numpy as np

from adaroll_solver import Allocator, Feedback, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation.protocol import MOST_ROLLOUTS, State
from adaroll_solver.arguments import whole_number


class DynamicSampling(Allocator):
    """Throws away a group whose outcomes are all alike, and asks a new question in its place."""

    draws_evenly = True

    def __init__(self, *, batch_size: int, group_size: int, max_draws: int = 4) -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        whole_number("max_draws", max_draws, 1, MOST_ROLLOUTS // self.budget)
        self.most_groups, self.most_rollouts = batch_size * max_draws, self.budget * max_draws

    def plan(self, state: State, questions: TrainingSet, tally: Tally) -> State:
        self._open_up_to(self.batch_size, questions, tally)
        return state

    def choose(self, state: State, questions: TrainingSet, tally: Tally, count: int) -> np.ndarray:
        thrown_away = (np.maximum(tally.successes, tally.failures) == self.group_size).sum()
        self._open_up_to(min(self.batch_size + thrown_away, self.most_groups), questions, tally)
        return tally.fill(self.group_size, count)

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        mixed = (tally.successes > 0) & (tally.failures > 0)
        return state, Feedback(weights=mixed[outcomes.group_id])

    def _open_up_to(self, groups: int, questions: TrainingSet, tally: Tally) -> None:
        if groups > len(tally):
            offered = questions.shuffled(tally.step, self.most_groups)
            tally.open(offered[len(tally) : groups], self.group_size)
