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
from adaroll_jax.rewards.protocol import Reply, TrainerState
from adaroll_jax.rewards.scoring import Rewards, Scores, Scoresheet
from adaroll_jax.sampling.engine import Finished
from adaroll_solver import Tally


class Grading:
    """The grading of one batch. A rollout's index is its turn in the order of finishing.

    Outcomes are reported to the tally until `adaptive_budget` rollouts have started. After that
    no choice can depend on them, so nothing is waited for until the end.
    """

    def __init__(
        self,
        rewards: Rewards,
        reply: Callable[[Finished], Reply],
        tally: Tally,
        state: TrainerState,
        adaptive_budget: int,
    ) -> None:
        self._rewards, self._reply, self._tally = rewards, reply, tally
        self._sheet, self._adaptive_budget = Scoresheet(rewards, state), adaptive_budget
        self._groups: list[int] = []  # by index
        self._unreported: list[int] = []

    def add(self, ended: list[Finished]) -> None:
        """Starts to grade them, and reports the outcomes that are due."""
        new = dict(enumerate(ended, start=len(self._groups)))
        self._groups += [rollout.group for rollout in ended]
        self._unreported += new

        def due() -> list[int]:
            self._sheet.add({index: self._reply(new[index]) for index in self._own(list(new))})
            last = len(self._groups) - self._rewards.lag if self.is_awaited() else 0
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

    def finish(self, order: list[int]) -> Scores:
        """The scores of the rollouts in that order."""
        own = self._own(order)
        grades = self._shared(lambda: (own, self._sheet.grades(own)))
        scores = self._rewards.scores([grades[index] for index in order])
        successes = dict(zip(order, scores.success, strict=True))
        for index in self._unreported:
            self._tally.finish(self._groups[index], successes[index])
        return scores

    def _own(self, indices: list[int]) -> list[int]:
        processes, own = jax.process_count(), jax.process_index()
        return [index for index in indices if self._groups[index] % processes == own]

    def _report(self, due: Callable[[], list[int]]) -> None:
        successes = self._shared(lambda: (own := due(), self._sheet.successes(own)))
        for index, success in successes.items():
            self._tally.finish(self._groups[index], success)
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


class NoGrading:
    """For rollouts that are only wanted as text. Each is ungraded."""

    def add(self, ended: list[Finished]) -> None: ...

    def report_all(self) -> None: ...

    def is_awaited(self) -> bool:
        return False

    def finish(self, order: list[int]) -> Scores:
        missing = np.full(len(order), np.nan)
        return Scores(missing, missing, np.zeros(len(order), bool), {})
