"""The host's side of the slot pool: grade what finished, refill as the allocator says."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import jax
import numpy as np

from adaroll_jax.allocation.protocol import Tally
from adaroll_jax.model.network import Network, Params
from adaroll_jax.sampling import pool as programs
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import Prompts, prefill
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.tasks.reward import Verdict, settled

Choose = Callable[[Tally, int], np.ndarray]  # (the tally, free slots) → questions to start
Grade = Callable[[int, Sequence[int]], Verdict]  # of (question, its completion)
_FREE = -1


class Sampler:
    def __init__(
        self,
        network: Network,
        distribution: TokenDistribution,
        stop_ids: tuple[int, ...],
        *,
        slots: int,
        max_new_tokens: int,
        decode_steps: int,
    ) -> None:
        self._slots, self._stop_ids = slots, stop_ids
        empty = partial(programs.empty_pool, network, slots, max_new_tokens)
        decode = partial(
            programs.decode,
            network=network,
            distribution=distribution,
            stop_ids=stop_ids,
            steps=decode_steps,
        )
        layout = programs.pool_shardings(network.mesh, jax.eval_shape(empty))
        self._empty = jax.jit(empty, out_shardings=layout)
        self._prefill = jax.jit(partial(prefill, network))
        self._admit = jax.jit(programs.admit, out_shardings=layout, donate_argnums=0)
        self._decode = jax.jit(decode, out_shardings=layout, donate_argnums=0)

    def sample(
        self, params: Params, prompts: Prompts, key: jax.Array, choose: Choose, grade: Grade
    ) -> Rollouts:
        """Runs rollouts until `choose` names no more and every one that started has finished.

        A token's randomness is addressed by (`key`, question, rollout, position), so a rollout
        does not depend on its slot or on what runs beside it. A verdict that does not come at once
        is worked out beside the next decode, and counts after it however soon it is ready.
        """
        prefixes = self._prefill(params, prompts)
        pool = self._empty()
        tally = Tally.empty(len(prompts.last_token))
        question, number, length = np.full((3, self._slots), _FREE, np.int32)
        finished: dict[tuple[int, int], dict[str, Any]] = {}  # by (question, number)
        awaited: list[tuple[int, Verdict]] = []  # by question
        steps = 0

        def count_awaited() -> None:
            while awaited:
                asked, verdict = awaited.pop()
                tally.finish(asked, settled(verdict))

        while True:
            free = np.flatnonzero(question == _FREE)
            admitted = np.full(self._slots, _FREE, np.int32)
            for slot, chosen in zip(free, choose(tally, len(free)), strict=False):
                admitted[slot] = question[slot] = chosen
                number[slot], length[slot] = tally.start(chosen), 0
            if (question == _FREE).all():
                if not awaited:
                    break
                count_awaited()  # the allocator may want more once it knows these
                continue
            if (admitted != _FREE).any():
                pool = self._admit(pool, prompts, key, admitted, number.copy())

            pool = self._decode(pool, params, prompts, prefixes)
            # Copies: on a CPU a view would pin buffers that the next call is to reuse.
            running, reached, tokens, logprobs = (
                np.array(x) for x in (pool.running, pool.length, pool.tokens, pool.logprobs)
            )
            steps += (reached - length)[question != _FREE].max()
            length = reached
            count_awaited()

            for slot in np.flatnonzero((question != _FREE) & ~running):
                end = length[slot]
                tokens[slot, end:], logprobs[slot, end:] = 0, 0
                verdict = grade(question[slot], tokens[slot, :end].tolist())
                if isinstance(verdict, Future):
                    awaited.append((question[slot], verdict))
                else:
                    tally.finish(question[slot], verdict)
                finished[question[slot], number[slot]] = {
                    "tokens": tokens[slot].copy(),
                    "logprobs": logprobs[slot].copy(),
                    "length": end,
                    "stopped": tokens[slot, end - 1] in self._stop_ids,
                    "outcome": verdict,
                }
                question[slot] = _FREE

        for rollout in finished.values():
            rollout["outcome"] = float(settled(rollout["outcome"]))
        order = sorted(finished)
        group_id, number = np.array(order).T
        columns = {
            name: np.array([finished[i][name] for i in order]) for name in finished[order[0]]
        }
        return Rollouts(
            group_id, number, **columns, tally=tally, slot_steps=int(steps) * self._slots
        )
