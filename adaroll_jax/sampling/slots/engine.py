"""The built-in engine: a pool of slots on the device, and the host's record of what is in each.

The pool halves as it drains. Unless a kernel reads only the live cache, that is only as wide as the
jobs so far have needed. Both sizes come from short ladders, since each pair is compiled.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from adaroll_jax.model.decoder import DecodingWeights
from adaroll_jax.model.network import Params
from adaroll_jax.sampling.engine import Completion, Engine, Job
from adaroll_jax.sampling.prompts import PromptShape, bucket
from adaroll_jax.sampling.slots import pool
from adaroll_jax.sampling.slots.passes import Piece, in_passes
from adaroll_jax.sampling.slots.programs import Programs
from adaroll_jax.sampling.slots.prompt_cache import PromptCache

# Decoding stops for a refill once finished slots have idled for this share of one step's work.
IDLE_STEPS = 0.25


@dataclass
class Occupant:
    """The job in a slot."""

    job: Job
    length: int = 0  # of its reply so far
    # Once the reply has ended, the tokens whose cache a later job can go on from.
    reusable: list[int] | None = None

    @property
    def start(self) -> int:
        """The positions before the reply's first input, which is the job's last token."""
        return len(self.job.tokens) - 1

    def is_continued_by(self, job: Job) -> bool:
        cached = self.reusable
        return cached is not None and list(job.tokens[:-1][: len(cached)]) == cached


class SlotEngine(Engine):
    """It is compiled for the distribution and the stop tokens of its `programs`.

    Its shapes suit `prompts`. A job and its reply may pass the longest of those by `most_tokens`.
    """

    _params: Params
    _weights: DecodingWeights | None
    _pool: pool.Pool | None
    _held: dict[int, Occupant]  # by slot
    _shape: tuple[int, int]  # slots, cached positions
    _most_idle: np.float32

    def __init__(self, programs: Programs, prompts: PromptShape, most_tokens: int = 0) -> None:
        self.programs, self._prompts, self.capacity = programs, prompts, programs.settings.slots
        self._longest = max(prompts.longest - 1, 1)
        self._longest += most_tokens or programs.settings.max_new_tokens
        self.reserve(self.capacity, self.capacity)
        self.unload()

    def reserve(self, jobs: int, prompts: int) -> None:
        self._sizes = self.programs.sizes(jobs)
        self._cache = PromptCache(self.programs, self._prompts, prompts)

    def load(self, params: Params) -> None:
        self._params, self.slot_steps = params, 0
        self._cache.load(params)

    def prefetch(self, prompts: Sequence[Sequence[int]], are_certain: Sequence[bool]) -> None:
        self._cache.expect(prompts, are_certain)
        if self._weights is None and any(are_certain):  # while there is most room for them
            self._cache.prefill(())

    def submit(self, jobs: Sequence[Job]) -> None:
        slots = {x.job.cache_key: slot for slot, x in self._held.items() if x.reusable is not None}
        later, new = {}, []
        for job in jobs:
            if (slot := slots.get(job.cache_key)) is None:
                new.append(Occupant(job))
            elif self._held[slot].is_continued_by(job):
                later[slot] = job
            else:  # its context was rewritten
                del self._held[slot]
                new.append(Occupant(job))
        if self._weights is None:
            self._weights = jax.block_until_ready(self.programs.weights(self._params))
        if later:
            self._continue(later, new)
        self._make_room(new)
        waiting = [(tuple(x.job.tokens), x) for x in new]
        while waiting:  # those whose prompts are held go first, since the others may push them out
            if ready := [(prompt, x) for prompt, x in waiting if prompt in self._cache.rows]:
                self._admit(ready)
                self._cache.keep(prompt for prompt, _ in ready)
            if waiting := [(prompt, x) for prompt, x in waiting if prompt not in self._cache.rows]:
                self._cache.prefill(prompt for prompt, _ in waiting)

    def step(self) -> list[Completion]:
        self._make_room([])
        self._pool = state = self.programs.decode(self._pool, self._weights, self._most_idle)
        # Copies: on a CPU a view would pin buffers that the next call is to reuse.
        read = (state.running, state.length, state.tokens, state.logprobs, state.routes)
        running, length, decoded, logprobs, routes = jax.tree.map(np.array, jax.device_get(read))
        replying = [(slot, x) for slot, x in sorted(self._held.items()) if x.reusable is None]
        self.slot_steps += max(int(length[slot]) - x.length for slot, x in replying) * len(length)
        finished, halted = [], np.zeros(len(length), bool)
        for slot, occupant in replying:
            job, tokens = occupant.job, decoded[slot, : length[slot]]
            end = job.stop_length and job.stop_length(tokens.tolist(), occupant.length)
            halted[slot], occupant.length = bool(end), end or len(tokens)
            if end or not running[slot]:
                own = slot, slice(occupant.length)
                chosen = None if routes is None else routes[own]
                finished.append(Completion(job, decoded[own], logprobs[own], chosen))
                self._vacate(slot, tokens)
        if (halted & running).any():
            self._pool = self.programs.halt(state, halted)
        return finished

    def release(self, cache_key: Hashable) -> None:
        self._held = {slot: x for slot, x in self._held.items() if x.job.cache_key != cache_key}

    def unload(self) -> None:
        self._params, self._weights, self._pool = {}, None, None
        self._held, self._shape = {}, (0, 0)
        self._cache.clear()

    def _vacate(self, slot: int, decoded: np.ndarray) -> None:
        """Frees the slot of a job that has ended, unless a later one is to go on from its cache."""
        occupant = self._held[slot]
        if occupant.job.cache_key is None:
            del self._held[slot]
        elif occupant.length < len(decoded) and not self.programs.can_rewind:
            occupant.reusable = []  # decoding ran on past a stop string
        else:  # the reply's last token has not been an input yet
            occupant.reusable = [*occupant.job.tokens, *decoded[: occupant.length - 1].tolist()]

    def _continue(self, jobs: dict[int, Job], new: list[Occupant]) -> None:
        """Starts each job in that slot, after computing the tokens that its cache lacks."""
        cached = {job.cache_key: len(self._held[slot].reusable or []) for slot, job in jobs.items()}
        self._held |= {slot: Occupant(job) for slot, job in jobs.items()}
        self._make_room(new)  # which may move them to other slots
        placed = [(slot, x) for slot, x in self._held.items() if x.job.cache_key in cached]
        pieces = []
        for slot, occupant in placed:
            held = cached[occupant.job.cache_key]
            pieces.append(Piece(slot, held, list(occupant.job.tokens[held:-1])))
        programs = self.programs
        for slots, tokens, at, count in in_passes(pieces, programs):
            earlier = programs.read_slots(self._pool, slots)
            computed = programs.prefill_after(self._params, tokens, earlier, at, count)
            self._pool = programs.write_slots(self._pool, computed, slots, at, count)
        self._pool = jax.block_until_ready(programs.begin(self._pool, self._admissions(placed)))

    def _admit(self, new: list[tuple[tuple[int, ...], Occupant]]) -> None:
        """Their prompts must be in the cache, after `_make_room`."""
        free = (slot for slot in range(self._shape[0]) if slot not in self._held)
        placed = [(slot, x) for (_, x), slot in zip(new, free, strict=False)]
        self._held |= placed
        admissions = self._admissions(placed, [self._cache.rows[prompt] for prompt, _ in new])
        self._pool = self.programs.admit(self._pool, self._cache.pages, admissions)

    def _admissions(
        self, placed: list[tuple[int, Occupant]], sources: Sequence[int] = ()
    ) -> pool.Admissions:
        def column(values: Sequence[object], dtype: type = np.int32) -> np.ndarray:
            """[S, ...]. Its entries past `used` are not read."""
            given: np.ndarray = np.array(values, dtype)
            return np.resize(given, (self._shape[0], *given.shape[1:]))

        return pool.Admissions(
            used=np.int32(len(placed)),
            slot=column([slot for slot, _ in placed]),
            seed=column([x.job.seed for _, x in placed], np.uint32),
            limit=column([x.job.max_tokens for _, x in placed]),
            source=column(sources),
            start=column([x.start for _, x in placed]),
            first_input=column([x.job.tokens[-1] for _, x in placed]),
        )

    def _make_room(self, new: list[Occupant]) -> None:
        """Resizes the pool for its jobs and the new ones, until the next refill."""
        programs, settings = self.programs, self.programs.settings
        everyone = [*self._held.values(), *new]
        end = max(
            x.start + min(x.length + settings.decode_steps, settings.max_new_tokens)
            for x in everyone
        )
        size = min(size for size in self._sizes if size >= len(everyone))
        self._most_idle = np.float32(IDLE_STEPS * size)
        end = self._longest if programs.reads_live_cache else end
        width = bucket(end, self._longest, per_doubling=1 if programs.is_coarse else 2)
        width = max(programs.positions(width), self._shape[1])
        if programs.is_coarse and self._held:  # through each size, so that no leap is compiled
            for between in (x for x in self._sizes if size < x < self._shape[0]):
                self._resize(programs.rows(between), width)
        self._resize(programs.rows(size), width)

    def _resize(self, size: int, width: int) -> None:
        if (size, width) == self._shape:
            return
        programs, slots = self.programs, list(self._held)
        kept = np.array(slots + [-1] * (size - len(slots)), np.int32)
        if slots and self._pool:
            cache = self._pool.cache
            for layer in range(len(cache)):
                cache[layer] = programs.resize_layer(cache[layer], kept, width)
                jax.block_until_ready(cache[layer])  # so that the old one is freed
            rest = programs.resize_slots(self._pool._replace(cache=[]), kept)
            self._pool = rest._replace(cache=cache)
        else:
            self._pool = None  # freed first
            self._pool = programs.empty(size, width)
        self._shape, self._held = (size, width), dict(enumerate(self._held.values()))
