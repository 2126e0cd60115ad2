"""A batch cut into blocks, each with its own budget and its own exact solution."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from adaroll_solver.bamdp.joint_states import JointStates, check_size
from adaroll_solver.bamdp.priorities import NEVER, Priorities, triangle
from adaroll_solver.bamdp.problem import Problem
from adaroll_solver.errors import InputError


class AlikeBlocks(NamedTuple):
    """Neighbouring blocks that are the same problem."""

    block: Problem
    questions: slice

    @property
    def repeats(self) -> int:
        return (self.questions.stop - self.questions.start) // self.block.batch_size

    def view(self, values: np.ndarray) -> np.ndarray:
        """[..., B] → [..., blocks, block size]."""
        return values[..., self.questions].reshape(*values.shape[:-1], self.repeats, -1)


def cut(problem: Problem, block_size: int) -> list[AlikeBlocks]:
    """A block's budget is what plain GRPO gives its questions. The last block may be smaller.

    Blocks that are too large to solve exactly are refused.
    """
    starts = np.arange(0, problem.batch_size, block_size)
    ends = np.minimum(starts + block_size, problem.batch_size)
    shapes = np.column_stack([ends - starts, np.add.reduceat(problem.even_sizes(), starts)])
    runs = []
    for first, repeats in sorted(
        zip(*np.unique(shapes, axis=0, return_index=True, return_counts=True)[1:], strict=True)
    ):
        size, budget = shapes[first].tolist()
        most = min(problem.max_group, budget - (size - 1) * problem.min_group)
        score = problem.score[: most + 1, : most + 1]
        block = dataclasses.replace(
            problem, batch_size=size, budget=budget, max_group=most, score=score
        )
        check_size(block)
        runs.append(AlikeBlocks(block, slice(int(starts[first]), int(ends[first + repeats - 1]))))
    return runs


class Blocks:
    """Chooses rollouts by the exact solution of each block.

    `priorities` decides two things that those solutions leave open: which of several optimal
    questions goes first, and what to do in a block while one of its outcomes is still unknown.
    """

    def __init__(self, problem: Problem, block_size: int, best: list[np.ndarray]) -> None:
        """`best` holds `bellman.Solution.best` for each run of `cut`."""
        self.block_size, self.best = block_size, best
        self._runs = cut(problem, block_size)
        self._optimal = [_reader(run.block, x) for run, x in zip(self._runs, best, strict=True)]

    def next_rollouts(
        self, priorities: Priorities, successes: np.ndarray, failures: np.ndarray
    ) -> np.ndarray:
        """Marks [..., B] the next question of each block that is past min_group and has budget."""
        waits, marks = priorities.wait(successes, failures), []
        for run, optimal in zip(self._runs, self._optimal, strict=True):
            allowed = optimal(run.view(successes), run.view(failures))
            first = np.where(allowed, run.view(waits), NEVER).argmin(axis=-1, keepdims=True)
            chosen = allowed & (np.arange(run.block.batch_size) == first)
            marks.append(chosen.reshape(*waits.shape[:-1], -1))
        return np.concatenate(marks, axis=-1)

    def queue(
        self,
        priorities: Priorities,
        successes: np.ndarray,
        failures: np.ndarray,
        pending: np.ndarray,
        depth: int,
    ) -> np.ndarray:
        """As `Priorities.queue`. Once min_group is paid, a rollout's wait is the number that its
        block will have in flight, which keeps the most blocks deciding on known outcomes.
        """
        exact = self.next_rollouts(priorities, successes, failures)
        sizes, queues = successes + failures + pending, []
        waits = np.moveaxis(priorities.queue(successes, failures, pending, depth), -1, 0)
        for run in self._runs:
            size, in_flight = run.view(sizes), run.view(pending).sum(axis=-1, keepdims=True)
            wait = np.moveaxis(run.view(waits), 0, -1).copy()  # [..., blocks, block size, depth]
            wait[..., 0][run.view(exact) & (in_flight == 0)] = -NEVER
            in_line = wait.reshape(*in_flight.shape[:-1], -1).argsort(axis=-1, kind="stable")
            turn = in_line.argsort(axis=-1).reshape(wait.shape)

            left = run.block.budget - size.sum(axis=-1, keepdims=True)
            possible = (turn < left[..., None]) & (wait != NEVER)
            owed = size[..., None] + np.arange(depth) < run.block.min_group
            queue = np.where(owed, wait, np.where(possible, in_flight[..., None] + turn, NEVER))
            queues.append(queue.reshape(*sizes.shape[:-1], -1, depth))
        return np.concatenate(queues, axis=-2)


def _reader(block: Problem, best: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """(successes, failures) [..., block size] → where a rollout is optimal, if anywhere."""
    if block.leaves_no_choice:
        return lambda s, f: s + f < block.budget // block.batch_size
    states = JointStates.of(block)
    starts = np.cumsum([0, *states.layer_sizes[:-1]])
    if best.dtype != np.uint8 or best.shape != (starts[-1], -(-block.batch_size // 8)):
        raise InputError(f"the table of actions has shape {best.shape}, for {starts[-1]} states")

    def optimal(successes: np.ndarray, failures: np.ndarray) -> np.ndarray:
        size = successes + failures
        layer = (size - block.min_group).sum(axis=-1)
        in_table = (layer < block.spare) & (size >= block.min_group).all(axis=-1)
        cells = (triangle(size) + successes - triangle(block.min_group)) * in_table[..., None]
        order = np.argsort(-cells, axis=-1)
        row = starts[layer * in_table] + states.number(np.take_along_axis(cells, order, axis=-1))
        bits = np.unpackbits(best[row], axis=-1, count=block.batch_size).astype(bool)
        return np.take_along_axis(bits, order.argsort(axis=-1), axis=-1) & in_table[..., None]

    return optimal
