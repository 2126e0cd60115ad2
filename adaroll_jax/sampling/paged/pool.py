"""The host's record of the pages: which sequence has which, and which are free."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax
import numpy as np

from adaroll_jax.model.attention import KeyValues
from adaroll_jax.model.kv_cache import NOWHERE
from adaroll_jax.sampling.paged.programs import Programs
from adaroll_jax.sampling.paged.sizes import Sizes
from adaroll_jax.sampling.paged.store import Copies, Store

SHRINKS_AT = 0.9  # of a smaller size, so that the pool does not have to grow again at once
Copy = tuple[int, int, int, int]  # from this replica and index, to this replica and index


@dataclass(eq=False)
class Cached:
    """The first `length` positions of a sequence, on one replica."""

    replica: int
    state: int  # its row of recurrent states
    pages: list[int] = field(default_factory=list)
    length: int = 0


class _Numbers:
    """Hands out the lowest that is free, so that the store stays small."""

    def __init__(self) -> None:
        self.users: list[int] = []  # of each
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self.users) - len(self._free)

    def take(self) -> int:
        if not self._free:
            self._free.append(len(self.users))
            self.users.append(0)
        self.users[number := heapq.heappop(self._free)] = 1
        return number

    def release(self, number: int) -> None:
        self.users[number] -= 1
        if not self.users[number]:
            heapq.heappush(self._free, number)

    def compact(self) -> list[int]:
        """Renumbers those in use from 0, and gives their old numbers."""
        kept = [number for number, count in enumerate(self.users) if count]
        self.users, self._free = [self.users[number] for number in kept], []
        return kept


class Pool:
    """Changes reach the devices in `synced`. The caller sees to it that there are enough pages."""

    def __init__(self, programs: Programs, sizes: Sizes) -> None:
        self._programs, self.sizes = programs, sizes
        self.store: Store = []
        self._pages, self._states = ([_Numbers() for _ in range(sizes.replicas)] for _ in range(2))
        self._sequences: set[Cached] = set()
        self._page_copies: list[Copy] = []
        self._state_copies: list[Copy] = []
        self._page, self._shares = sizes.page, sizes.network.kernels.reads_live_pages
        self._size = 0

    def free(self, replica: int) -> int:
        return self.sizes.most_pages - len(self._pages[replica])

    def new(self, replica: int) -> Cached:
        self._sequences.add(cached := Cached(replica, self._states[replica].take()))
        return cached

    def fork(self, source: Cached, replica: int) -> Cached:
        """A sequence that goes on from `source`. It shares the full pages if it can."""
        fork, numbers = self.new(replica), self._pages[replica]
        if self._shares and replica == source.replica:
            fork.pages = source.pages[: source.length // self._page]
            for page in fork.pages:
                numbers.users[page] += 1
        for page in source.pages[len(fork.pages) : -(-source.length // self._page)]:
            fork.pages.append(numbers.take())
            self._page_copies.append((source.replica, page, replica, fork.pages[-1]))
        if source.length and self.sizes.network.shape.delta:
            self._state_copies.append((source.replica, source.state, replica, fork.state))
        fork.length = source.length
        return fork

    def lacking(self, cached: Cached, positions: int) -> int:
        """The pages that `grow` would take."""
        return -(-positions // self._page) - len(cached.pages)

    def grow(self, cached: Cached, positions: int) -> None:
        numbers = self._pages[cached.replica]
        cached.pages += [numbers.take() for _ in range(self.lacking(cached, positions))]

    def release(self, cached: Cached) -> None:
        if self._page_copies or self._state_copies:  # while their sources are still whole
            self.synced()
        self._sequences.remove(cached)
        self._states[cached.replica].release(cached.state)
        for page in cached.pages:
            self._pages[cached.replica].release(page)

    def synced(self) -> Store:
        """The store, with room for every page, and with the forks' copies made."""
        programs, sizes = self._programs, self.sizes
        highest = max(len(numbers.users) for numbers in self._pages)
        if not self.store:  # a state for each job and each prompt, and one for the shared start
            self._size = sizes.pool(highest)
            self.store = programs.empty(sizes.page, sizes.rows + sizes.prompt_rows + 1, self._size)
        elif highest > self._size:
            self._size = sizes.pool(highest)
            self._resize([range(self._size)] * sizes.replicas)
        if not (self._page_copies or self._state_copies):
            return self.store
        count = -(-sizes.rows // 8)  # a refill is of a few slots, and pays for those
        (nothing,) = self._in_calls([(0, 0, 0, NOWHERE)], count)
        calls = (self._in_calls(x, count) for x in (self._page_copies, self._state_copies))
        for pages, states in itertools.zip_longest(*calls, fillvalue=nothing):
            self.store = programs.copy(self.store, pages, states)
        self._page_copies, self._state_copies = [], []
        return self.store

    def shrink(self) -> None:
        """Under a kernel that reads every page, moves those in use to a smaller pool."""
        used = int(max(map(len, self._pages)) / SHRINKS_AT)
        if self._shares or (size := self.sizes.pool(used)) >= self._size:
            return
        self.synced()
        kept = [numbers.compact() for numbers in self._pages]
        moved = [{old: new for new, old in enumerate(own)} for own in kept]
        for cached in self._sequences:
            cached.pages = [moved[cached.replica][page] for page in cached.pages]
        self._size = size
        self._resize([own + [0] * (size - len(own)) for own in kept])

    def _resize(self, kept: list[range] | list[list[int]]) -> None:
        pages = np.array(kept, np.int32)
        for layer in range(len(self.store)):
            if isinstance(self.store[layer], KeyValues):
                self.store[layer] = self._programs.resize_layer(self.store[layer], pages)
                jax.block_until_ready(self.store[layer])  # so that the old one is freed

    def _in_calls(self, copies: list[Copy], count: int) -> Iterator[Copies]:
        """Each call has up to `count` sources, and as many writes on each replica."""
        copies, replicas = sorted(copies, reverse=True), self.sizes.replicas
        while copies:
            sources: dict[tuple[int, int], int] = {}
            source, written = np.zeros((replicas, count), np.int32), [0] * replicas
            target = source + NOWHERE + np.arange(count, dtype=np.int32)
            while copies and written[copies[-1][2]] < count:
                if len(sources) == count and copies[-1][:2] not in sources:
                    break
                *origin, replica, index = copies.pop()
                place = replica, written[replica]
                source[place] = sources.setdefault((origin[0], origin[1]), len(sources))
                target[place], written[replica] = index, written[replica] + 1
            origins = np.resize(np.array(list(sources), np.int32), (count, 2))
            yield Copies(origins[:, 0], origins[:, 1], source, target)
