"""Reinforce-Ada (arXiv 2510.04996): sample until a group is balanced, and train on a few.

The authors' code, read in forks of its repository, has `group_size = 4`, `max_group = 32`, a
`round_size` of 8 and the `centered` advantage.
"""

import numpy as np

from adaroll_solver.allocation.protocol import Feedback, Outcomes, State, Tally, TrainingSet
from adaroll_solver.allocation.uniform import Uniform
from adaroll_solver.arguments import whole_number


class ReinforceAda(Uniform):
    """Samples in rounds until a question has G/2 of each outcome, and trains on G of them.

    A round is `round_size` rollouts, or G. A group with an ungraded rollout gets no further round.
    """

    def __init__(
        self,
        *,
        batch_size: int,
        group_size: int,
        max_group: int | None = None,
        round_size: int | None = None,
    ) -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        self._round = (
            group_size if round_size is None else whole_number("round_size", round_size, 1)
        )
        self._most = self._largest_group(max_group)
        self.most_rollouts = batch_size * self._most
        self.max_in_flight = batch_size * min(self._round, self._most)

    def choose(self, state: State, questions: TrainingSet, tally: Tally, count: int) -> np.ndarray:
        short = np.minimum(tally.successes, tally.failures) < max(self.group_size // 2, 1)
        another = short & (tally.pending == 0)
        rounds = -(-(tally.sizes + another) // self._round)
        return tally.fill(np.minimum(rounds * self._round, self._most), count)

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        """Trains on the most balanced G rollouts of a group. The others only feed its baseline."""
        kept, size = np.zeros(len(outcomes.success), bool), self.group_size
        for group in range(len(tally)):
            own = outcomes.group_id == group
            right, wrong = (np.flatnonzero(own & (outcomes.success == x)) for x in (1, 0))
            rights = min(len(right), max(size // 2, size - len(wrong)))
            kept[right[:rights]] = kept[wrong[: size - rights]] = True
        return state, Feedback(weights=kept)
