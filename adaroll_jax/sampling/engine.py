"""The seam to whatever samples: jobs of tokens go in, and tokens come out."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from adaroll_jax.model.network import Params
from adaroll_jax.sampling.distribution import TokenDistribution


class Job(NamedTuple):
    """A request for one reply.

    Attributes:
        tokens: all that the model has seen so far.
        max_tokens: the most tokens that the reply may have.
        seed: the address of its randomness, as six numbers of 32 bits. No two jobs of a batch have
            the same one, and a reply should depend on nothing but its job and the weights.
        distribution: the `temperature`, `top_p`, `top_k` and `min_p` to sample at, over the first
            `vocab_size` ids. A temperature of 0 is greedy.
        stop_ids: the tokens that end the reply, and are a part of it.
        stop_length: None, or a function that finds a stop string. It takes the reply's tokens and
            how many of them it has seen before, and gives the length at which the reply ends, or
            None. An engine may call it to stop early. The reply is cut there in any case.
        cache_key: None, or a key that other jobs will share, whose tokens often start with this
            job's and its reply's. An engine may keep what it has computed until that is released.
    """

    tokens: Sequence[int]
    max_tokens: int
    seed: tuple[int, ...]
    distribution: TokenDistribution
    stop_ids: tuple[int, ...] = ()
    stop_length: Callable[[Sequence[int], int], int | None] | None = None
    cache_key: Hashable | None = None


class Completion(NamedTuple):
    """The reply to a job.

    Attributes:
        job: the job that it answers.
        tokens: the reply, unpadded. It ends with a stop token, holds a stop string, or has
            `max_tokens` tokens.
        logprobs: the log-probability of each under the job's distribution.
        routes: for a mixture of experts, a checksum of the experts that each token chose, or None.
    """

    job: Job
    tokens: ArrayLike
    logprobs: ArrayLike
    routes: ArrayLike | None = None


class Engine:
    """Turns jobs into completions. It knows no question, group, reward or turn.

    A subclass defines `load`, `submit` and `step`. It may ignore the other methods' hints.

    Attributes:
        capacity: the most jobs that it is given at once.
        slot_steps: if the engine counts it, the tokens that it has had room to decode since `load`.
            The log's `occupancy` is the share of them that were used.
    """

    capacity: int = 64
    slot_steps: int = 0

    def load(self, params: Params) -> None:
        """Begins a batch, which is sampled from these weights."""
        raise NotImplementedError

    def submit(self, jobs: Sequence[Job]) -> None:
        """Starts these jobs beside those that are running."""
        raise NotImplementedError

    def step(self) -> list[Completion]:
        """Decodes a few tokens of each running job, and returns those that have finished."""
        raise NotImplementedError

    def reserve(self, jobs: int, prompts: int) -> None:
        """Says before `load` how many jobs will run at once, and how many prompts to cache."""

    def prefetch(self, prompts: Sequence[Sequence[int]], are_certain: Sequence[bool]) -> None:
        """Names prompts that later jobs will or may have, so that one pass can prefill them."""

    def release(self, cache_key: Hashable) -> None:
        """Says that no further job has this key."""

    def unload(self) -> None:
        """Ends the batch, even if jobs are running. The update then needs the devices' memory."""
