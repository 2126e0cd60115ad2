"""The engine: a pool of slots on the device, and the host's record of what is in each.

The pool halves as it drains. Unless a kernel reads only the live cache, that is only as wide as the
rollouts so far have needed. Both sizes come from short ladders, since each pair is compiled.
"""

from dataclasses import dataclass, field

import jax
import numpy as np

from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.sampling.engine import Extension, Finished, Request
from adaroll_jax.sampling.prompts import bucket
from adaroll_jax.sampling.slots import pool
from adaroll_jax.sampling.slots.passes import Piece, in_passes
from adaroll_jax.sampling.slots.programs import Programs
from adaroll_jax.sampling.slots.prompt_cache import PromptCache
from adaroll_jax.sampling.stop_strings import StopStrings

# Decoding stops for a refill once finished slots have idled for this share of one step's work.
IDLE_STEPS = 0.25


@dataclass
class Occupant:
    """The rollout in a slot."""

    group: int
    number: int
    start: int  # the positions before its current reply's first input
    length: int = 0  # of that reply so far
    is_paused: bool = False  # the reply has ended
    opened: bool = False  # the reply began inside thinking
    overran: bool = False  # decoding went on past the reply's stop string
    history: list[int] = field(default_factory=list)  # an episode's tokens after its prompt

    @property
    def rollout(self) -> tuple[int, int]:
        return self.group, self.number


class SlotEngine:
    """The `Engine` that runs the model."""

    def __init__(self, programs: Programs, stops: StopStrings | None = None) -> None:
        self.programs, self._stops, self.capacity = programs, stops, programs.settings.slots

    def open(self, request: Request, timed: Stopwatch) -> "Slots":
        return Slots(self.programs, self._stops, request, timed)


class Slots:
    """One batch's pool and prompt cache."""

    def __init__(
        self, programs: Programs, stops: StopStrings | None, request: Request, timed: Stopwatch
    ) -> None:
        self._programs, self._stops, self._timed, self._request = programs, stops, timed, request
        self._sizes = programs.sizes(request.slots(programs.settings.slots))
        self._cache = PromptCache(programs, request)
        self._cache.load()
        self._weights = jax.block_until_ready(programs.weights(request.params))
        self._pool: pool.Pool | None = None
        self._shape = (0, 0)  # slots, cached positions
        self._held: dict[int, Occupant] = {}  # by slot
        self._patience = np.float32(0)
        self.slot_steps = 0

    def __len__(self) -> int:
        return len(self._held)

    def start(self, rollouts: list[tuple[int, int]]) -> None:
        """Those whose prompts are held go first, since loading the others may drop them."""
        new = [Occupant(*rollout, len(self._cache.ids(rollout[0])) - 1) for rollout in rollouts]
        if questions := self._request.questions:
            for x in new:
                x.opened = questions[self._request.tally.questions[x.group]].opens_thinking
        self._make_room(new)
        while new:
            if ready := [x for x in new if x.group in self._cache.rows]:
                self._admit(ready)
                self._cache.keep(x.group for x in ready)
            if new := [x for x in new if x.group not in self._cache.rows]:
                with self._timed("prefill"):
                    self._cache.load(x.group for x in new)

    def advance(self) -> list[Finished]:
        """Also frees the slots of the rollouts that finish, unless they are episodes."""
        self._pool = state = self._programs.decode(self._pool, self._weights, self._patience)
        # Copies: on a CPU a view would pin buffers that the next call is to reuse.
        read = (state.running, state.length, state.tokens, state.logprobs, state.routes)
        running, length, tokens, logprobs, routes = jax.tree.map(np.array, jax.device_get(read))
        replying = [(slot, x) for slot, x in sorted(self._held.items()) if not x.is_paused]
        self.slot_steps += max(int(length[slot]) - x.length for slot, x in replying) * len(length)
        finished, halted = [], np.zeros(len(length), bool)
        for slot, occupant in replying:
            ids, end = tokens[slot, : length[slot]], None
            if self._stops:
                end = self._stops.length(ids.tolist(), occupant.length, occupant.opened)
            halted[slot], occupant.length = end is not None, end or len(ids)
            if end or not running[slot]:
                kept = np.arange(tokens.shape[1]) < occupant.length
                own = (np.where(kept, tokens[slot], 0), np.where(kept, logprobs[slot], 0))
                stopped = bool(end or ids[-1] in self._programs.stop_ids)
                reply = Finished(*occupant.rollout, *own, occupant.length, stopped)
                finished.append(
                    reply._replace(routes=jax.tree.map(lambda x, at=slot: x[at].copy(), routes))
                )
                occupant.is_paused, occupant.overran = True, occupant.length < len(ids)
        if (halted & running).any():
            self._pool = self._programs.halt(state, halted)
        if not self._request.episode_tokens:
            self.release(finished)
        return finished

    def release(self, replies: list[Finished]) -> None:
        ended = {reply[:2] for reply in replies}
        self._held = {slot: x for slot, x in self._held.items() if x.rollout not in ended}

    def extend(self, extensions: list[Extension]) -> None:
        by_rollout = {x.reply[:2]: x for x in extensions}
        for occupant in self._held.values():
            if extension := by_rollout.get(occupant.rollout):
                occupant.start += occupant.length + len(extension.tokens)
                occupant.length, occupant.is_paused = 0, False
                occupant.opened = extension.opens_thinking
        self._make_room([])

        rows, pieces = np.zeros((self._shape[0], 3), np.int32), []
        for slot, occupant in self._held.items():
            if occupant.rollout in by_rollout:
                reply, given, limit, _ = by_rollout[occupant.rollout]
                # The reply's last token has not been an input yet, and the last given one is next.
                *cached, first_input = int(reply.tokens[reply.length - 1]), *given
                occupant.history += [*reply.tokens[: reply.length].tolist(), *given]
                if occupant.overran and not self._programs.can_rewind:
                    cached = [*self._cache.ids(occupant.group), *occupant.history[:-1]]
                pieces.append(Piece(slot, occupant.start - len(cached), cached))
                rows[slot] = min(limit, len(reply.tokens)), occupant.start, first_input
        programs = self._programs
        for slots, tokens, at, count in in_passes(pieces, programs):
            earlier = programs.read_slots(self._pool, slots)
            computed = programs.prefill_after(self._request.params, tokens, earlier, at, count)
            self._pool = programs.write_slots(self._pool, computed, slots, at, count)
        self._pool = jax.block_until_ready(programs.resume(self._pool, *rows.T))

    def _admit(self, new: list[Occupant]) -> None:
        """Their prompts must be in the cache, after `_make_room`."""
        free = [slot for slot in range(self._shape[0]) if slot not in self._held][: len(new)]
        self._held |= zip(free, new, strict=True)
        most, cache, limit = (
            self._programs.settings.max_new_tokens,
            self._cache,
            self._request.limit,
        )
        rows = np.zeros((self._shape[0], 7), np.int32)
        for row, slot, x in zip(rows, free, new, strict=False):
            tokens = min(limit(*x.rollout), most) if limit else most
            row[:] = slot, *x.rollout, tokens, cache.rows[x.group], x.start, cache.ids(x.group)[-1]
        admissions = pool.Admissions._make([np.int32(len(free)), *rows.T])
        self._pool = self._programs.admit(self._pool, cache.pages, self._request.key, admissions)

    def _make_room(self, new: list[Occupant]) -> None:
        """Resizes the pool for its rollouts and the new ones, until the next refill."""
        programs, settings = self._programs, self._programs.settings
        everyone = [*self._held.values(), *new]
        end = max(
            x.start + min(x.length + settings.decode_steps, settings.max_new_tokens)
            for x in everyone
        )
        longest = max(self._cache.prompts.longest - 1, 1)
        longest += self._request.episode_tokens or settings.max_new_tokens
        size = min(size for size in self._sizes if size >= len(everyone))
        self._patience = np.float32(IDLE_STEPS * size)
        end = longest if programs.reads_live_cache else end
        width = bucket(end, longest, per_doubling=1 if programs.is_coarse else 2)
        width = max(programs.positions(width), self._shape[1])
        if programs.is_coarse and self._held:  # through each size, so that no leap is compiled
            for between in (x for x in self._sizes if size < x < self._shape[0]):
                self._resize(programs.rows(between), width)
        self._resize(programs.rows(size), width)

    def _resize(self, size: int, width: int) -> None:
        if (size, width) == self._shape:
            return
        programs, slots = self._programs, list(self._held)
        kept = np.array(slots + [-1] * (size - len(slots)), np.int32)
        if slots and self._pool:
            cache = self._pool.cache
            for layer in range(len(cache)):
                cache[layer] = programs.resize_layer(cache[layer], kept, width)
                jax.block_until_ready(cache[layer])  # so that the old one is freed
            self._pool = programs.resize_slots(self._pool._replace(cache=[]), kept)._replace(
                cache=cache
            )
        else:
            self._pool = None  # freed first
            self._pool = programs.empty(size, width)
        self._shape, self._held = (size, width), dict(enumerate(self._held.values()))
