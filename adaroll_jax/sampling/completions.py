"""Takes an engine's completions, and holds it to its contract."""

from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.sampling.engine import Completion, Engine, Job

T = TypeVar("T")


class Sample(NamedTuple):
    """A completion that has been checked, and cut at any stop string."""

    tokens: list[int]
    logprobs: np.ndarray
    routes: np.ndarray | None
    stopped: bool  # by itself, and not by its limit


def decoded(
    engine: Engine, running: MutableMapping[tuple[int, ...], tuple[Job, T]]
) -> Iterator[tuple[T, Sample]]:
    """One step of the engine. Each job that ends leaves `running`, where its seed is its key."""
    given = engine.step()
    if not isinstance(given, list) or not all(isinstance(x, Completion) for x in given):
        raise InputError(f"An engine's step must give a list of Completion, not {given!r:.80}")
    for completion in given:
        if not isinstance(completion.job, Job) or completion.job.seed not in running:
            raise InputError(
                "An engine must complete each job that it is given once, and `load` must drop "
                f"those of earlier batches. No running job is {completion.job!r:.80}"
            )
        job, owner = running.pop(completion.job.seed)
        yield owner, _checked(completion, job)


def _checked(completion: Completion, job: Job) -> Sample:
    """The engine may be a user's, and padding would be learnt as if the model had written it."""
    array, vocabulary = np.asarray(completion.tokens), range(job.distribution.vocab_size)

    def require(holds: Any, what: str) -> None:
        if not holds:
            raise InputError(f"An engine must give {what}. It gave {array.tolist()!r:.80}")

    limit = job.max_tokens
    require(array.ndim == 1 and 0 < len(array) <= limit, f"from 1 to {limit} tokens for this job")
    tokens = array.tolist()
    are_ids = array.dtype.kind in "iu" and min(tokens) in vocabulary and max(tokens) in vocabulary
    require(are_ids, f"tokens that are integers from 0 to {vocabulary[-1]}")
    require(set(job.stop_ids).isdisjoint(tokens[:-1]), "no token after a stop token")
    require(np.shape(completion.logprobs) == array.shape, "a log-probability for each token")
    if completion.routes is not None:
        require(np.shape(completion.routes) == array.shape, "a route for each token")
    end = job.stop_length(tokens, 0) if job.stop_length else None
    stopped = end is not None or tokens[-1] in job.stop_ids
    require(stopped or len(tokens) == limit, f"the stop token of a reply of under {limit} tokens")
    routes = None if completion.routes is None else np.asarray(completion.routes)[:end]
    return Sample(tokens[:end], np.asarray(completion.logprobs)[:end], routes, stopped)
