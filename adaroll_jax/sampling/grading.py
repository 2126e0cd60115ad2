"""When the allocator hears of each outcome, and how the processes divide the grading.

An outcome counts at a point that depends only on the order in which rollouts finish. It is waited
for if it is not ready by then, and held back if it is ready sooner, so allocation never depends
on timing. One process grades each group, so a deadline or a random reward cannot split them.
"""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adaroll_jax.base import hosts
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.rewards.protocol import TrainerState
from adaroll_jax.rewards.scoring import Rewards, Scores, Scoresheet
from adaroll_solver import Tally


class Grading:
    """The grading of one batch. A rollout's index is its turn in the order of finishing.

    Outcomes are reported to the tally until `adaptive_budget` rollouts have started. After that
    no choice can depend on them, so nothing is waited for until the end.
    """

    def __init__(
        self, rewards: Rewards, tally: Tally, state: TrainerState, adaptive_budget: int
    ) -> None:
        self._rewards, self._tally, self._adaptive_budget = rewards, tally, adaptive_budget
        self._sheet = Scoresheet(rewards, state)
        self._rollouts: list[Rollout] = []  # by index
        self._unreported: list[int] = []

    def add(self, ended: list[Rollout]) -> None:
        """Starts to grade them, and reports the outcomes that are due."""
        new = dict(enumerate(ended, start=len(self._rollouts)))
        self._rollouts += ended
        self._unreported += new

        def due() -> list[int]:
            self._sheet.add({index: new[index] for index in self._own(list(new))})
            last = len(self._rollouts) - self._rewards.lag if self.is_awaited() else 0
            return [
                index
                for index in self._own(self._unreported if last > 0 else [])
                if index < last and not (index in new and self._sheet.needs_algebra(index))
            ]

        self._report(due)

    def is_awaited(self) -> bool:
        """Whether an outcome that could change the allocator's choice is still to be reported."""
        return bool(self._unreported) and self._tally.sizes.sum() < self._adaptive_budget

    def report_all(self) -> None:
        self._report(lambda: self._own(self._unreported))

    def finish(self) -> tuple[list[Rollout], Scores]:
        """Gives each rollout its rewards. They are ordered by group, and then by number."""
        places = [(rollout.group, rollout.number) for rollout in self._rollouts]
        order = sorted(range(len(places)), key=places.__getitem__)
        own, rollouts = self._own(order), [self._rollouts[index] for index in order]
        grades = self._shared(lambda: (own, self._sheet.grades(own)))
        scores = self._rewards.scores([grades[index] for index in order])
        for at, rollout in enumerate(rollouts):
            rollout.reward, rollout.success = scores.reward[at], scores.success[at]
            rollout.rewards = {name: values[at] for name, values in scores.parts.items()}
        for rollout in (self._rollouts[index] for index in self._unreported):
            self._tally.finish(rollout.group, rollout.success)
        return rollouts, scores

    def _own(self, indices: list[int]) -> list[int]:
        processes, own = jax.process_count(), jax.process_index()
        return [index for index in indices if self._rollouts[index].group % processes == own]

    def _report(self, due: Callable[[], list[int]]) -> None:
        successes = self._shared(lambda: (own := due(), self._sheet.successes(own)))
        for index, success in successes.items():
            self._tally.finish(self._rollouts[index].group, success)
        if successes:
            self._unreported = [index for index in self._unreported if index not in successes]

    def _shared(self, work: Callable[[], tuple[list[int], list[Any]]]) -> dict[int, Any]:
        """Every process's values by index. `work` gives this one's indices and values."""
        allocated = zlib.crc32(np.append(self._tally.questions, self._tally.sizes).tobytes())
        everyones = hosts.from_each(lambda: (allocated, work()))
        if any(theirs != allocated for theirs, _ in everyones):
            raise RuntimeError(
                "the processes allocated rollouts differently. They need the same software and "
                "kind of machine, and an allocator and a utility with no randomness of their own."
            )
        return {index: x for _, found in everyones for index, x in zip(*found, strict=True)}
