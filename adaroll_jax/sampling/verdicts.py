"""The grading of one batch, divided among the processes and known to all of them."""

import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import jax
import numpy as np

from adaroll_jax import hosts
from adaroll_jax.sampling.slots import Finished
from adaroll_jax.tasks.reward import Verdict, settled
from adaroll_solver import Tally

Grade = Callable[[int, Sequence[int]], Verdict]  # of (group, its completion)
LATER = -1.0  # in place of a verdict that is still being worked out


class Verdicts:
    """One process grades each rollout, so a deadline or a random reward cannot split them."""

    def __init__(self, grade: Grade, tally: Tally, slots: int) -> None:
        self._grade, self._tally, self._slots = grade, tally, slots
        self.finished: list[Finished] = []
        self.outcomes: list[float] = []
        self.awaited: list[int] = []  # places in `finished`
        self._own: dict[int, Verdict] = {}

    def add(self, ended: list[Finished]) -> None:
        """Counts the verdicts that were awaited, and those of `ended` that come at once."""
        known = {place: settled(verdict) for place, verdict in self._own.items()}
        new = range(len(self.finished), len(self.finished) + len(ended))
        self.finished += ended
        self.outcomes += [LATER] * len(ended)
        self._own = {}
        for place, rollout in zip(new, ended, strict=True):
            if place % jax.process_count() == jax.process_index():
                verdict = self._grade(rollout.group, rollout.tokens[: rollout.length].tolist())
                if isinstance(verdict, Future):
                    self._own[place] = verdict
                else:
                    known[place] = verdict

        places, self.awaited = [*self.awaited, *new], []
        for place, outcome in zip(places, self._shared(places, known), strict=True):
            if outcome == LATER:
                self.awaited.append(place)
            else:
                self.outcomes[place] = outcome
                self._tally.finish(self.finished[place].group, outcome)

    def _shared(self, places: list[int], known: dict[int, float]) -> list[float]:
        own = np.zeros(2 * self._slots + 1, np.float32)  # one shape, so it compiles once
        own[: len(places)] = [known.get(place, LATER) for place in places]
        allocated = np.append(self._tally.questions, self._tally.sizes)
        own[-1] = zlib.crc32(allocated.tobytes()) % 2**24  # exact in float32
        everyones = hosts.gather(own)
        if (everyones[:, -1] != own[-1]).any():
            raise RuntimeError(
                "the processes allocated rollouts differently. They need the same software and "
                "kind of machine, and an allocator and a utility with no randomness of their own."
            )
        return [float(everyones[place % len(everyones), at]) for at, place in enumerate(places)]
