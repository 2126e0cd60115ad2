"""Plain GRPO: every question gets the same number of rollouts."""

from adaroll_solver.allocation.protocol import (
    MOST_ROLLOUTS,
    Allocator,
    Feedback,
    Outcomes,
    State,
    Tally,
    TrainingSet,
)
from adaroll_solver.arguments import whole_number


class Uniform(Allocator):
    """Asks the next B questions of a shuffled order, G times each.

    Args:
        reason: why it stands in for the default strategy, if it does. The log then says so.
    """

    draws_evenly = True

    def __init__(self, *, batch_size: int, group_size: int, reason: str = "") -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        self.most_groups, self.reason = batch_size, reason

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        return state, Feedback(metrics={"allocator_reason": self.reason} if self.reason else {})

    def _largest_group(self, max_group: int | None) -> int:
        """For a subclass whose groups can grow: `max_group`, which is 4·G by default."""
        most = MOST_ROLLOUTS // self.batch_size
        return whole_number("max_group", max_group or 4 * self.group_size, 1, most)
