"""The scheduler: grade what has finished, and refill the engine as the allocator says."""

from collections.abc import Callable

import numpy as np

from adaroll_jax.sampling.engine import Engine, Finished, Request
from adaroll_jax.sampling.grading import Grading, NoGrading
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.sampling.stopwatch import Stopwatch
from adaroll_solver import Tally

Choose = Callable[[Tally, int], np.ndarray]  # (the tally, free slots) → the group of each to start


def schedule(
    engine: Engine, request: Request, choose: Choose, grading: Grading | NoGrading | None = None
) -> Rollouts:
    """Runs rollouts until `choose` names no more and every one that started has finished."""
    timed, tally = Stopwatch(), request.tally
    grading = grading or NoGrading()
    finished: list[Finished] = []
    with timed("prefill"):
        decoding = engine.open(request, timed)
    while True:
        with timed("allocation"):
            chosen = choose(tally, request.slots(engine.capacity) - len(decoding))
        new = [(int(group), tally.start(group)) for group in chosen]
        if new or len(decoding):
            with timed("decode"):
                decoding.start(new)
                ended = decoding.advance()
            finished += ended
            with timed("grading"):
                grading.add(ended)
        elif grading.is_awaited():  # the allocator may want more once it knows these outcomes
            with timed("grading"):
                grading.report_all()
        else:
            break

    order = sorted(range(len(finished)), key=lambda index: finished[index][:2])
    with timed("grading"):
        scores = grading.finish(order)
    *columns, histories = zip(*(finished[index] for index in order), strict=True)
    group_id, number, tokens, logprobs, length, stopped = map(np.array, columns)
    if histories := tuple(filter(None, histories)):
        length -= [history.given.sum() for history in histories]
    sampled = (group_id, number, tokens, logprobs, length, stopped)
    return Rollouts(*sampled, scores, tally, decoding.slot_steps, dict(timed.seconds), histories)
