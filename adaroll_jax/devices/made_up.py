"""Steps on made-up tokens, for whatever times or rehearses the engine and the update."""

from collections.abc import Sequence

import numpy as np

from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.grpo.experience import Example, Experience, Shapes
from adaroll_jax.model.network import Params
from adaroll_jax.sampling.engine import Engine, Job


def run_jobs(
    engine: Engine, params: Params, jobs: Sequence[Job], timed: Stopwatch
) -> list[TokenSequence]:
    """Keeps the engine full until each has ended. They come back in their order."""
    started, done = 0, dict[tuple[int, ...], TokenSequence]()
    with timed("prefill"):
        engine.load(params)
        engine.prefetch([job.tokens for job in jobs], [True] * len(jobs))
    while len(done) < len(jobs):
        if new := jobs[started : len(done) + engine.capacity]:
            with timed("prefill"):
                engine.submit(new)
        started += len(new)
        with timed("decode"):
            for job, *reply in engine.step():
                done[job.seed] = TokenSequence(job.tokens).with_reply(*reply)  # type: ignore[arg-type]
    engine.unload()
    return [done[job.seed] for job in jobs]


def experience_of(
    sequences: Sequence[TokenSequence], advantages: np.ndarray, shapes: Shapes
) -> Experience:
    weights = (x.mask / x.mask.sum() / len(sequences) for x in sequences)
    return Experience([list(map(Example, sequences, advantages, weights))], shapes)
