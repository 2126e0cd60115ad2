"""Single-stream Policy Optimization (arXiv 2509.13232).

The authors' code (verl-recipe) starts each tracker from 8 extra rollouts, and adapts its discount.
Ours starts at Beta(½, ½), so that every method spends the same rollouts.
"""

import numpy as np

from adaroll_solver import Allocator, Feedback, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation.protocol import State
from adaroll_solver.arguments import numbers

LEAST_WEIGHT = 0.05


class SingleStream(Allocator):
    """SPO: N questions drawn by their spread, one rollout each, against a tracked pass rate.

    A question's tracker is Beta(α, β) from (½, ½). A visit multiplies both by `discount`.
    """

    gives_baselines = True

    def __init__(self, *, batch_size: int, group_size: int, discount: float = 0.875) -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        self._discount = float(numbers("discount", discount, shape=(), at_most=1))

    def init(self, questions: TrainingSet) -> State:
        return {"tracker": np.full((2, questions.size), 0.5)}

    def plan(self, state: State, questions: TrainingSet, tally: Tally) -> State:
        value = state["tracker"][0] / state["tracker"].sum(axis=0)
        weight = np.sqrt(value * (1 - value)) + LEAST_WEIGHT
        drawn = questions.random(tally.step).choice(
            questions.size, self.budget, self.budget > questions.size, weight / weight.sum()
        )
        tally.open(drawn, 1)
        return state

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        tracker, graded = state["tracker"].copy(), ~np.isnan(outcomes.success)
        asked = tally.questions[outcomes.group_id]
        value = tracker[0, asked] / tracker[:, asked].sum(axis=0)
        value *= np.abs(outcomes.reward[graded]).max(initial=0) or 1  # SPO's rewards are 0 or 1
        tracker[:, asked[graded]] *= self._discount
        np.add.at(tracker.T, tally.questions, np.column_stack([tally.successes, tally.failures]))

        # Advantages are standardised over the whole step.
        raw = (outcomes.reward - value)[graded]
        mean, spread = (raw.mean(), raw.std(ddof=1)) if len(raw) > 1 else (0, 1)
        return {"tracker": tracker}, Feedback(
            value + mean, np.full(len(asked), 1 / (spread + 1e-8))
        )
