"""The host's handle on the pool: which rollout is in which slot, and what shape the pool needs.

The cache is only as wide as the rollouts so far have needed, and the pool halves as it drains.
Both sizes come from short ladders, since each pair of them is compiled.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from adaroll_jax.model.network import Params
from adaroll_jax.sampling import pool
from adaroll_jax.sampling.buckets import bucket
from adaroll_jax.sampling.programs import Programs
from adaroll_jax.sampling.prompt_cache import PromptCache

Limit = Callable[[int, int], int]  # (group, number) → the most tokens that it may take
# Decoding stops for a refill once finished slots have idled for this share of one step's work.
IDLE_STEPS = 0.25


class Finished(NamedTuple):
    group: int
    number: int
    tokens: np.ndarray  # [T], 0 beyond `length`
    logprobs: np.ndarray  # [T]
    length: int


class Slots:
    """One batch's pool."""

    def __init__(self, programs: Programs, params: Params, cache: PromptCache, key: jax.Array):
        self._programs, self._cache, self._key = programs, cache, key
        self._weights = jax.block_until_ready(programs.weights(params))
        self._pool: pool.Pool | None = None
        self._shape = (0, 0)  # slots, cached positions
        self._held: dict[int, tuple[int, int]] = {}  # slot → (group, number)
        self._length, self._patience = np.zeros(0, np.int32), np.float32(0)
        self.slot_steps = 0

    def __len__(self) -> int:
        """The rollouts that are running."""
        return len(self._held)

    def admit(self, rollouts: list[tuple[int, int]], limit: Limit | None) -> None:
        """Starts each (group, number). Their prompts must be in the cache, after `make_room`."""
        free = [slot for slot in range(self._shape[0]) if slot not in self._held][: len(rollouts)]
        self._held |= zip(free, rollouts, strict=True)
        self._length[free] = 0
        most, cache = self._programs.settings.max_new_tokens, self._cache
        rows = np.zeros((self._shape[0], 7), np.int32)
        for row, slot, (group, number) in zip(rows, free, rollouts, strict=False):
            ids, tokens = cache.ids(group), min(limit(group, number), most) if limit else most
            row[:] = slot, group, number, tokens, cache.rows[group], len(ids) - 1, ids[-1]
        new = pool.Admissions._make([np.int32(len(free)), *rows.T])
        self._pool = self._programs.admit(self._pool, cache.pages, self._key, new)

    def decode(self) -> Iterator[Finished]:
        """Advances the rollouts, and frees the slots of those that finish."""
        self._pool = state = self._programs.decode(self._pool, self._weights, self._patience)
        # Copies: on a CPU a view would pin buffers that the next call is to reuse.
        running, length, tokens, logprobs = map(
            np.array, jax.device_get((state.running, state.length, state.tokens, state.logprobs))
        )
        self.slot_steps += int((length - self._length)[list(self._held)].max()) * len(length)
        self._length = length
        for slot in sorted(self._held):
            if not running[slot]:
                kept = np.arange(tokens.shape[1]) < length[slot]
                ids, scores = (np.where(kept, x[slot], 0) for x in (tokens, logprobs))
                yield Finished(*self._held.pop(slot), ids, scores, int(length[slot]))

    def make_room(self, new_groups: list[int]) -> None:
        """Resizes the pool for its rollouts and one more of each group, until the next refill."""
        programs, settings = self._programs, self._programs.settings
        slots = list(self._held)
        groups = [group for group, _ in self._held.values()] + new_groups
        starts = np.array([len(self._cache.ids(group)) - 1 for group in groups])
        reach = np.append(self._length[slots], [0] * len(new_groups)) + settings.decode_steps
        ends = starts + np.minimum(reach, settings.max_new_tokens)
        longest = max(self._cache.prompts.longest - 1, 1) + settings.max_new_tokens
        size = min(size for size in programs.sizes if size >= len(groups))
        size, self._patience = programs.rows(size), np.float32(IDLE_STEPS * size)
        width = programs.positions(bucket(int(ends.max()), longest, per_doubling=2))
        width = max(width, self._shape[1])
        if (size, width) == self._shape:
            return
        kept = np.array(slots + [-1] * (size - len(slots)), np.int32)
        if slots and self._pool:
            cache = self._pool.cache
            for layer in range(len(cache)):
                cache[layer] = programs.resize_layer(cache[layer], kept, width)
                jax.block_until_ready(cache[layer])  # so that the old one is freed
            self._pool = programs.resize_slots(self._pool._replace(cache=[]), kept)._replace(
                cache=cache
            )
            self._length = self._length[kept]
        else:
            self._pool = None  # freed first
            self._pool, self._length = programs.empty(size, width), np.zeros(size, np.int32)
        self._shape, self._held = (size, width), dict(enumerate(self._held.values()))
