"""The grades of one batch of rollouts on one process, as they come in."""

from collections.abc import Mapping, Sequence

import numpy as np

from adaroll_jax.rewards.protocol import Grade, Pending, Reply, TrainerState
from adaroll_jax.rewards.weighted import Rewards, success_of


class Scoresheet:
    """Rollouts are known by an index. A reward that takes batches is called as late as can be."""

    def __init__(self, rewards: Rewards, state: TrainerState) -> None:
        self._rewards, self._state = rewards, state
        self._replies: dict[int, Reply] = {}
        self._pending: dict[str, dict[int, Pending]] = {name: {} for name in rewards.by_name}

    def add(self, replies: Mapping[int, Reply]) -> None:
        self._replies |= replies
        single = [name for name, x in self._rewards.by_name.items() if not x.takes_batches]
        self._start(single, list(replies))

    def needs_algebra(self, index: int) -> bool:
        pending = self._pending[self._rewards.success].get(index)
        return pending is not None and pending.needs_algebra

    def successes(self, indices: Sequence[int]) -> list[float]:
        """Waits for the reward that decides success, and for no other."""
        name = self._rewards.success
        self._start([name], indices)
        grades = [self._pending[name][i].wait() for i in indices]
        # As in `Rewards.scores`, a None from one of TRL's is a failure if another reward may count.
        fails = self._rewards.by_name[name].takes_batches and len(self._pending) > 1
        values = [np.nan_to_num(x) if fails and not late else x for x, late in grades]
        return success_of(values).tolist()

    def grades(self, indices: Sequence[int]) -> list[list[Grade]]:
        """Waits for every reward."""
        self._start(list(self._pending), indices)
        return [[pending[i].wait() for pending in self._pending.values()] for i in indices]

    def _start(self, names: list[str], indices: Sequence[int]) -> None:
        """Those that run in threads go first, so that they run beside the rest."""
        rewards = self._rewards.by_name
        for name in sorted(names, key=lambda name: rewards[name].blocks):
            if new := [index for index in indices if index not in self._pending[name]]:
                started = rewards[name].start([self._replies[i] for i in new], self._state)
                self._pending[name] |= zip(new, started, strict=True)
