"""The built-in engine. A job takes pages as it grows, and they are all freed after the batch."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from functools import partial

import jax
import numpy as np

from adaroll_jax.model.decoder import DecodingWeights
from adaroll_jax.model.network import Params
from adaroll_jax.sampling.engine import Completion, Engine, Job
from adaroll_jax.sampling.paged.decoding import Slots
from adaroll_jax.sampling.paged.pool import Pool
from adaroll_jax.sampling.paged.prefill import prefill
from adaroll_jax.sampling.paged.programs import Programs
from adaroll_jax.sampling.paged.scheduler import Request, Scheduler
from adaroll_jax.sampling.paged.sizes import Sizes

# Decoding stops for a refill once finished slots have idled for this share of one step's work.
IDLE_STEPS = 0.25


class PagedEngine(Engine):
    """It is compiled for the distribution and the stop tokens of its `programs`."""

    scheduler: Scheduler  # from `load` to `unload`
    _weights: DecodingWeights

    def __init__(self, programs: Programs, sizes: Sizes) -> None:
        sizes.check()
        self.programs, self.sizes, self.capacity = programs, sizes, sizes.slots

    def reserve(self, jobs: int, prompts: int) -> None:
        self.sizes = dataclasses.replace(self.sizes, slots=jobs, prompts=prompts)

    def load(self, params: Params) -> None:
        programs, self.slot_steps = self.programs, 0
        self._weights = jax.block_until_ready(programs.weights(params))
        pool = Pool(programs, self.sizes)
        compute = partial(prefill, programs, params, pool)
        self.scheduler = Scheduler(pool, compute, programs.settings.decode_steps)

    def prefetch(self, prompts: Sequence[Sequence[int]], are_certain: Sequence[bool]) -> None:
        self.scheduler.prompts.expect(prompts)

    def submit(self, jobs: Sequence[Job]) -> None:
        self.scheduler.add(jobs)
        self.scheduler.schedule()
        jax.block_until_ready(self.scheduler.pool.store)  # so that this counts as prefill

    def step(self) -> list[Completion]:
        scheduler, pool = self.scheduler, self.scheduler.pool
        scheduler.schedule()
        pool.shrink()
        places, slots = self._slots()
        most_idle = np.float32(IDLE_STEPS * self._size_for(len(places)))
        pool.store, decoded = self.programs.decode(pool.synced(), self._weights, slots, most_idle)
        decoded = jax.device_get(decoded)
        counts, tokens, logprobs = (x.T.tolist() for x in decoded[:3])
        self.slot_steps += max(counts) * len(counts)

        finished = []
        for request, slot in places.items():
            count, checked = counts[slot], len(request.tokens)
            scheduler.running[request].length += count
            request.tokens += tokens[slot][:count]
            request.logprobs += logprobs[slot][:count]
            if decoded.routes is not None:
                request.routes += decoded.routes[:count, slot].tolist()
            if length := request.ended_at(checked, self.programs.stop_ids):
                finished.append(request.completion(length))
                scheduler.end(request, length)
        return finished

    def release(self, cache_key: Hashable) -> None:
        self.scheduler.release(cache_key)

    def unload(self) -> None:
        vars(self).pop("scheduler", None)
        vars(self).pop("_weights", None)

    def _size_for(self, jobs: int) -> int:
        """The slots halve as they drain, and each size is compiled."""
        settings = self.programs.settings
        # Replies that end within one call leave no tail worth compiling for.
        halvings = settings.halvings if settings.max_new_tokens > settings.decode_steps else 0
        sizes = [-(-self.sizes.slots // 2**n) for n in range(halvings + 1)]
        return min((size for size in sizes if size >= jobs), default=sizes[0])

    def _slots(self) -> tuple[dict[Request, int], Slots]:
        """Each running job's slot, and the slots' arrays."""
        running, sizes = self.scheduler.running, self.sizes
        loads = collections.Counter(cached.replica for cached in running.values())
        fullest = (max(loads.values()) - 1) * sizes.replicas + 1
        rows = -(-self._size_for(fullest) // sizes.replicas)
        count = rows * sizes.replicas
        free = [itertools.count(first) for first in range(0, count, rows)]
        places = {request: next(free[cached.replica]) for request, cached in running.items()}

        table = np.zeros((count, sizes.pages(sizes.longest)), np.int32)
        seeds, numbers = np.zeros((count, 6), np.uint32), np.zeros((count, 5), np.int32)
        for request, slot in places.items():
            cached, job, length = running[request], request.job, len(request.tokens)
            table[slot, : len(cached.pages)], seeds[slot] = cached.pages, job.seed
            last = (request.tokens or job.tokens)[-1]
            numbers[slot] = cached.state, cached.length, last, length, job.max_tokens - length
        return places, Slots(table, seeds, *numbers.T)
