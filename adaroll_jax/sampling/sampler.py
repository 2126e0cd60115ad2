"""The scheduler: grade what finished, and refill as the allocator says."""

from collections.abc import Callable

import jax
import numpy as np

from adaroll_jax.model.network import Network, Params
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.programs import Programs
from adaroll_jax.sampling.prompt_cache import PromptCache
from adaroll_jax.sampling.prompts import PromptSet
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.sampling.slots import Limit, Slots
from adaroll_jax.sampling.stopwatch import Stopwatch
from adaroll_jax.sampling.verdicts import Grade, Verdicts
from adaroll_solver import Tally

Choose = Callable[[Tally, int], np.ndarray]  # (the tally, free slots) → the group of each to start


class Sampler:
    def __init__(
        self,
        network: Network,
        distribution: TokenDistribution,
        stop_ids: tuple[int, ...],
        settings: Sampling,
    ) -> None:
        self._capacity, self._stop_ids = settings.slots, stop_ids
        self._programs = Programs(network, distribution, stop_ids, settings)

    def sample(
        self,
        params: Params,
        prompts: PromptSet,
        key: jax.Array,
        tally: Tally,
        choose: Choose,
        grade: Grade,
        *,
        room: int,
        limit: Limit | None = None,
    ) -> Rollouts:
        """Runs rollouts until `choose` names no more and every one that started has finished.

        `choose` may open more groups than `tally` starts with. `room` prompts are held at once.
        A token's randomness is addressed by (`key`, group, rollout, position), so a rollout
        does not depend on its slot or on what runs beside it. A verdict that does not come at once
        is worked out beside the next decode, and counts after it however soon it is ready.
        `limit` cuts rollouts short, which gives random weights the lengths of real answers.
        """
        timed = Stopwatch()
        with timed("prefill"):
            cache = PromptCache(self._programs, params, prompts, tally, room)
            cache.load()
            slots = Slots(self._programs, params, cache, key)
        verdicts = Verdicts(grade, tally, self._capacity)

        def start(waiting: list[tuple[int, int]]) -> None:
            """Those whose prompts are held go first, since loading the others may drop them."""
            slots.make_room([group for group, _ in waiting])
            while waiting:
                if ready := [x for x in waiting if x[0] in cache.rows]:
                    slots.admit(ready, limit)
                if waiting := [x for x in waiting if x[0] not in cache.rows]:
                    with timed("prefill"):
                        cache.load(group for group, _ in waiting)

        while True:
            with timed("allocation"):
                chosen = choose(tally, self._capacity - len(slots))
            new = [(int(group), tally.start(group)) for group in chosen]
            # With only verdicts left, the allocator may still want more once it knows them.
            if not (new or slots or verdicts.awaited):
                break
            ended = []
            if new or slots:
                with timed("decode"):
                    start(new)
                    ended = list(slots.decode())
            with timed("grading"):
                verdicts.add(ended)

        finished = verdicts.finished
        order = sorted(range(len(finished)), key=lambda place: finished[place][:2])
        columns = (np.array(column)[order] for column in zip(*finished, strict=True))
        group_id, number, tokens, logprobs, length = columns
        stopped = np.isin(tokens[np.arange(len(length)), length - 1], self._stop_ids)
        return Rollouts(
            group_id,
            number,
            tokens,
            logprobs,
            length,
            stopped,
            np.array(verdicts.outcomes)[order],
            tally,
            slots.slot_steps,
            dict(timed.seconds),
        )
