"""Knapsack RL (arXiv 2509.25849): group sizes follow from each question's last pass rate.

The authors' code (liziniu/KnapsackRL) takes the pass rate from a question's last 16 rewards, clips
advantages at ±5, and allows groups of 128. Ours takes it from the last visit, and allows 4·G.
"""

import numpy as np

from adaroll_solver.allocation.protocol import Feedback, Outcomes, State, Tally, TrainingSet
from adaroll_solver.allocation.uniform import Uniform

# A mixed question claims enough rollouts to see its rarer outcome with this probability.
SURE_ENOUGH = 0.9


class Knapsack(Uniform):
    """Gives a question G rollouts at its first visit, and `knapsack_sizes` after that."""

    def __init__(
        self, *, batch_size: int, group_size: int, min_group: int = 2, max_group: int | None = None
    ) -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        self._least, self._most = min_group, self._largest_group(max_group)

    def init(self, questions: TrainingSet) -> State:
        return {"pass_rates": np.full(questions.size, -1.0)}  # −1 until its first visit

    def plan(self, state: State, questions: TrainingSet, tally: Tally) -> State:
        batch = questions.shuffled(tally.step, self.batch_size)
        rates, sizes = state["pass_rates"][batch], np.full(len(batch), self.group_size)
        seen = rates >= 0
        sizes[seen] = knapsack_sizes(rates[seen], sizes[seen].sum(), self._least, self._most)
        tally.open(batch, sizes)
        return state

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        rates, graded = state["pass_rates"].copy(), tally.successes + tally.failures
        rates[tally.questions[graded > 0]] = tally.successes[graded > 0] / graded[graded > 0]
        return {"pass_rates": rates}, Feedback()


def knapsack_sizes(rates: np.ndarray, budget: int, least: int, most: int) -> np.ndarray:
    """Maximises Σ (1 − pⁿ − (1 − p)ⁿ)·p(1 − p)²: the chance of a gradient, times its worth.

    That gives nothing to a question with p = 0 or 1. So the others share only what they claim
    together, which is ⌊ln 0.1 / ln max(p, 1 − p)⌋ each beyond `least`. The rest goes evenly to
    the questions with p = 0, or if there are none, to those with p = 1.
    """
    mixed = (rates > 0) & (rates < 1)
    claims = np.log(1 - SURE_ENOUGH) / np.log(np.maximum(rates, 1 - rates)[mixed])
    claimed = int(np.minimum(claims, most).astype(int).sum())
    p, n = rates[:, None], np.arange(least, most)
    # What rollout n + 1 adds. It falls with n, so taking the largest gains is optimal.
    gain = ((p**n * (1 - p) + (1 - p) ** n * p) * p * (1 - p) ** 2).ravel()
    question, size = (x.ravel() for x in np.broadcast_arrays(np.arange(len(rates))[:, None], n))

    by_gain = np.lexsort([size, -gain])
    spare_to = rates == (0 if (rates == 0).any() else 1)
    rank = np.where(spare_to[question], 1, 2)
    rank[by_gain[mixed[question[by_gain]]][:claimed]] = 0
    taken = np.lexsort([size, -gain, rank])[: budget - least * len(rates)]
    return least + np.bincount(question[taken], minlength=len(rates))
