"""Model Predictive Prompt Selection (arXiv 2507.04632).

For MATH, the authors' code (thu-rllab/MoPPS) has a `candidate_ratio` of 16 and a `discount` of 1.
"""

import numpy as np

from adaroll_solver.allocation.protocol import Feedback, Outcomes, State, Tally, TrainingSet
from adaroll_solver.allocation.uniform import Uniform
from adaroll_solver.arguments import numbers, whole_number


class MoPPS(Uniform):
    """Thompson sampling of the B questions nearest a pass rate of ½, and then ordinary groups.

    They come from the next `candidate_ratio`·B of the shuffled order. At a visit, a question's
    Beta keeps the share `discount` of its distance from Beta(1, 1). The defaults are the
    authors' for Countdown.
    """

    draws_evenly = False

    def __init__(
        self, *, batch_size: int, group_size: int, candidate_ratio: int = 8, discount: float = 0.5
    ) -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        self._ratio = whole_number("candidate_ratio", candidate_ratio, 1)
        self._discount = float(numbers("discount", discount, shape=(), at_most=1))

    def init(self, questions: TrainingSet) -> State:
        return {"counts": np.zeros((2, questions.size))}  # discounted successes and failures

    def plan(self, state: State, questions: TrainingSet, tally: Tally) -> State:
        count = max(min(self._ratio * self.batch_size, questions.size), self.batch_size)
        candidates = questions.shuffled(tally.step, count)
        drawn = questions.random(tally.step).beta(*(1 + state["counts"][:, candidates]))
        nearest = np.argsort(np.abs(drawn - 0.5), kind="stable")[: self.batch_size]
        tally.open(candidates[nearest], self.group_size)
        return state

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        counts = state["counts"].copy()
        counts[:, tally.questions] *= self._discount
        np.add.at(counts.T, tally.questions, np.column_stack([tally.successes, tally.failures]))
        return {"counts": counts}, Feedback()
