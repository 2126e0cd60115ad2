"""Plain GRPO: every question gets the same number of rollouts."""

from adaroll_solver.allocation.protocol import Allocator


class Uniform(Allocator):
    """Asks the next B questions of a shuffled order, G times each."""

    draws_evenly = True

    def __init__(self, *, batch_size: int, group_size: int) -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        self.most_groups = batch_size
