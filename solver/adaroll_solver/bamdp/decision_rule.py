"""A solved policy's decisions, on arrays of many batches at once."""

import numpy as np

from adaroll_solver.bamdp.blocks import Blocks
from adaroll_solver.bamdp.priorities import Priorities, PrioritiesByQuestion, as_queue, served
from adaroll_solver.bamdp.problem import Problem


class DecisionRule:
    """Turns a policy's solved tables into choices of rollouts, for many batches at once."""

    def __init__(self, problem: Problem, index: np.ndarray, blocks: Blocks | None = None) -> None:
        self.problem, self.index, self.blocks = problem, index, blocks
        self.priorities = (
            Priorities(problem, index)
            if problem.shares_prior
            else PrioritiesByQuestion(
                (Priorities(kind.problem, table), kind.questions)
                for kind, table in zip(problem.kinds, index, strict=True)
            )
        )

    def queue(
        self, successes: np.ndarray, failures: np.ndarray, pending: np.ndarray, depth: int
    ) -> np.ndarray:
        """[..., B, depth]: the waits of each question's next rollouts."""
        # Blocks were solved for a full batch, and priorities hold for a batch of any size.
        if self.blocks is None or successes.shape[-1] < self.problem.batch_size:
            return self.priorities.queue(successes, failures, pending, depth)
        return self.blocks.queue(self.priorities, successes, failures, pending, depth)

    def play(self, successes: np.ndarray, waves: int | None = None) -> np.ndarray:
        """The final group sizes [batches, B], deciding a rollout at a time or in `waves`.

        `successes[batch, question, n]` counts those among its first n rollouts, for n up to M.
        """
        problem = self.problem
        if waves is not None and waves < problem.budget:
            return self._play_in_waves(successes, -(-problem.budget // waves))
        if self.blocks is None:
            # Each outcome is known before the next choice, so a question's waits can be read
            # along its own sequence of outcomes, and the whole batch is decided in one selection.
            waits = self.priorities.wait(successes, np.arange(problem.max_group + 1) - successes)
            return served(as_queue(waits), problem.budget).sum(axis=-1)
        sizes = np.full(successes.shape[:-1], problem.min_group)
        while sizes[0].sum() < problem.budget:  # blocks are independent, so all move at once
            sizes += self.blocks.next_rollouts(self.priorities, *counts_at(successes, sizes))
        return sizes

    def _play_in_waves(self, successes: np.ndarray, wave: int) -> np.ndarray:
        sizes, budget = np.zeros(successes.shape[:-1], np.int64), self.problem.budget
        for spent in range(0, budget, wave):
            count = min(wave, budget - spent)
            depth = min(count, self.problem.max_group)
            queue = self.queue(*counts_at(successes, sizes), np.zeros_like(sizes), depth)
            sizes += served(queue, count).sum(axis=-1)
        return sizes


def running_successes(outcomes: np.ndarray) -> np.ndarray:
    """Outcomes [..., M] → the successes among the first 0 to M of them."""
    return np.insert(outcomes.cumsum(axis=-1, dtype=np.int32), 0, 0, axis=-1)


def counts_at(successes: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The successes and failures of groups of these sizes, from `running_successes`."""
    wins = np.take_along_axis(successes, sizes[..., None], axis=-1)[..., 0]
    return wins, sizes - wins
