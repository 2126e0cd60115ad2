"""Decides which jobs have pages. None is dropped, and no decision depends on the clock.

When pages run out, the caches of prompts go first, and then those of episodes that wait for their
tools. After those the youngest job gives its own back, and is later computed again from its tokens.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from adaroll_jax.sampling.engine import Completion, Job
from adaroll_jax.sampling.paged.pool import Cached, Pool
from adaroll_jax.sampling.paged.prefill import Piece
from adaroll_jax.sampling.paged.prompt_cache import PromptCache
from adaroll_jax.sampling.paged.sizes import HEADROOM


@dataclass(eq=False)
class Request:
    """A job, and its reply so far."""

    job: Job
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[int] = field(default_factory=list)

    def context(self) -> list[int]:
        """What its cache must hold. Its last token has not been an input yet."""
        return [*self.job.tokens, *self.tokens][:-1]

    def reach(self, steps: int) -> int:
        """The positions that it has cached after so many more tokens."""
        return len(self.job.tokens) - 1 + min(len(self.tokens) + steps, self.job.max_tokens)

    def ended_at(self, checked: int, stop_ids: tuple[int, ...]) -> int | None:
        """The reply's length, if it has ended. Its first `checked` tokens hold no stop string."""
        if self.job.stop_length and (length := self.job.stop_length(self.tokens, checked)):
            return length
        has_ended = len(self.tokens) == self.job.max_tokens or self.tokens[-1] in stop_ids
        return len(self.tokens) if has_ended else None

    def completion(self, length: int) -> Completion:
        routes = self.routes[:length] or None
        return Completion(self.job, self.tokens[:length], self.logprobs[:length], routes)


class Scheduler:
    """It serves one batch, which is decoded `steps` tokens at a time."""

    def __init__(self, pool: Pool, prefill: Callable[[list[Piece], int], None], steps: int) -> None:
        self.pool, self._sizes, self._prefill, self._steps = pool, pool.sizes, prefill, steps
        self.prompts = PromptCache(pool, prefill)
        self.running: dict[Request, Cached] = {}  # the oldest first
        self._waiting = collections.deque[Request]()
        self._idle: dict[Hashable, Piece] = {}  # between an episode's turns, by its cache key
        self._loads = [0] * pool.sizes.replicas  # the running and the idle

    def add(self, jobs: Sequence[Job]) -> None:
        """An episode's later turn goes first, since it holds pages already."""
        self._waiting.extendleft(Request(x) for x in reversed(jobs) if x.cache_key in self._idle)
        self._waiting.extend(Request(x) for x in jobs if x.cache_key not in self._idle)

    def end(self, request: Request, length: int) -> None:
        """Its reply has ended after `length` tokens. A later job may go on from its cache."""
        cached, key = self.running.pop(request), request.job.cache_key
        overrun = len(request.tokens) - length  # past a stop string
        # A recurrent state cannot drop its last tokens.
        if key is None or (overrun and self._sizes.network.shape.delta):
            self._release(cached)
            return
        cached.length -= overrun
        self.release(key)
        self._idle[key] = Piece(cached, request.context()[: cached.length])

    def release(self, cache_key: Hashable) -> None:
        if idle := self._idle.pop(cache_key, None):
            self._release(idle.cached)

    def schedule(self) -> None:
        """Gives each running job the pages for its next tokens, and starts those that then fit."""
        pool, pieces = self.pool, []
        for request, cached in list(self.running.items()):
            reach = request.reach(self._steps)
            while request in self.running and (lacking := pool.lacking(cached, reach)) > 0:
                if pool.free(cached.replica) >= lacking:
                    pool.grow(cached, reach)
                elif not (self.prompts.drop_one(cached.replica) or self._drop_idle(cached.replica)):
                    self._preempt(cached.replica)

        self.prompts.begin()
        while self._waiting and (found := self._cache_for(request := self._waiting[0])):
            self.running[self._waiting.popleft()] = found
            pool.grow(found, request.reach(self._steps))
            if found.length < request.reach(0):
                pieces.append(Piece(found, request.context()))
        if self._waiting and not self.running:
            raise MemoryError(f"the cache has no room for {self._waiting[0].reach(0):,} tokens")
        self._prefill(pieces, -(-self._sizes.slots // 4))
        self.prompts.trim()

    def _cache_for(self, request: Request) -> Cached | None:
        """One that holds a start of its tokens, on a replica with room for the rest."""
        key = request.job.cache_key
        if (idle := self._idle.get(key)) and request.context()[: len(idle.tokens)] == idle.tokens:
            lacking = self.pool.lacking(idle.cached, request.reach(self._steps))
            if self._has_pages(idle.cached.replica, lacking, but=key):
                return self._idle.pop(key).cached
            if self.running:
                return None
        self.release(key)

        sizes, prompt = self._sizes, tuple(request.job.tokens)
        pages, is_cached = sizes.pages(request.reach(self._steps)), prompt in self.prompts
        for_prompt = (
            sizes.pages(len(prompt) - 1) if self._is_prompt(request) and not is_cached else 0
        )
        for replica in sorted(range(sizes.replicas), key=self._loads.__getitem__):
            if self._has_slot(replica) and self._has_pages(replica, pages + for_prompt, but=prompt):
                self._loads[replica] += 1
                if not self._is_prompt(request):
                    return self.pool.new(replica)
                if not is_cached:
                    others = (tuple(x.job.tokens) for x in self._waiting if self._is_prompt(x))
                    spare = pages + HEADROOM * self._loads[replica]
                    self.prompts.compute(prompt, replica, others, spare)
                return self.pool.fork(self.prompts.use(prompt), replica)
        return None

    def _is_prompt(self, request: Request) -> bool:
        """Whether other jobs may have the same tokens. An episode's later turns are its own."""
        job = request.job
        return len(job.tokens) <= self._sizes.prompt.longest and job.cache_key not in self._idle

    def _has_slot(self, replica: int) -> bool:
        while self._loads[replica] >= self._sizes.rows:
            if self.running or not self._drop_idle(replica):
                return False
        return True

    def _has_pages(self, replica: int, pages: int, *, but: Hashable) -> bool:
        """Waiting episodes keep their caches, unless nothing else could run.

        `but` is a prompt or a cache key whose pages must stay.
        """
        while self.pool.free(replica) < pages + HEADROOM * self._loads[replica]:
            is_dropped = self.prompts.drop_one(replica, but)
            if not is_dropped and (self.running or not self._drop_idle(replica, but)):
                return False
        return True

    def _drop_idle(self, replica: int, but: Hashable = None) -> bool:
        keys = [key for key, x in self._idle.items() if x.cached.replica == replica and key != but]
        if keys:
            self.release(keys[-1])  # the one that will wait longest
        return bool(keys)

    def _preempt(self, replica: int) -> None:
        youngest = [x for x, cached in self.running.items() if cached.replica == replica][-1]
        self._release(self.running.pop(youngest))
        self._waiting.appendleft(youngest)

    def _release(self, cached: Cached) -> None:
        self._loads[cached.replica] -= 1
        self.pool.release(cached)
