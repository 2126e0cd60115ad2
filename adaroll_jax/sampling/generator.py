"""From questions to graded rollouts, for a training step or an evaluation."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import jax
import numpy as np

from adaroll_jax.checks import InputError
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Params
from adaroll_jax.progress import Progress
from adaroll_jax.randomness import Stream, sampling_key
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import PromptSet
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.sampling.sampler import Choose, Sampler
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.tasks.reward import Verdict, Verifier
from adaroll_jax.tasks.task import Task
from adaroll_solver import Tally

_shared_sampler = lru_cache(maxsize=16)(Sampler)  # so that a process's runs compile it once


class Generator:
    """Samples for any of `prompts`, with programs whose shapes fit them all.

    An evaluation takes `batch_size` questions at a time.
    """

    def __init__(
        self, model: BaseModel, sampling: Sampling, prompts: list[list[int]], *, batch_size: int
    ) -> None:
        self._prompts, self._batch_size = PromptSet.of(prompts), batch_size
        longest_prompt = self._prompts.longest
        positions = model.network.shape.max_positions
        if longest_prompt + sampling.max_new_tokens > positions:
            raise InputError(
                f"the longest prompt ({longest_prompt} tokens) and Sampling.max_new_tokens = "
                f"{sampling.max_new_tokens} pass the model's {positions} positions. "
                "Lower that, or Data.max_prompt_tokens."
            )
        self._tokenizer = model.tokenizer
        self.between_refills: Callable[[], None] = lambda: None  # may raise, to give a batch up
        self.distribution = TokenDistribution(
            model.tokenizer.vocab_size, sampling.temperature, sampling.top_p
        )
        self._sampler = _shared_sampler(
            model.network, self.distribution, model.tokenizer.stop_ids, sampling
        )

    def prompts(self, task: Task) -> PromptSet:
        return dataclasses.replace(self._prompts, ids=task.prompts)

    def sample(
        self,
        params: Params,
        task: Task,
        verifier: Verifier,
        key: jax.Array,
        tally: Tally,
        choose: Choose,
        room: int,
    ) -> Rollouts:
        """For the questions of `task` that `tally` opens. `room` prompts are held at once."""

        def grade(group: int, completion: Sequence[int]) -> Verdict:
            response = self._tokenizer.decode_reply(completion)
            return verifier(response, task.questions[tally.questions[group]].answer)

        def refill(tally: Tally, count: int) -> np.ndarray:
            self.between_refills()
            return choose(tally, count)

        prompts = self.prompts(task)
        return self._sampler.sample(params, prompts, key, tally, refill, grade, room=room)

    def evaluate(
        self,
        params: Params,
        task: Task,
        verifier: Verifier,
        samples: int,
        seed: int,
        progress: Progress,
        *,
        until_success: bool = False,
    ) -> Iterator[Rollouts]:
        """`samples` rollouts for each question, a batch of questions at a time."""
        size, choose = self._batch_size, _until_success if until_success else _as_planned
        for start in progress.track("Evaluation", range(0, len(task), size)):
            tally = Tally(len(task))
            tally.open(np.arange(start, min(start + size, len(task))), samples)
            key = sampling_key(seed, Stream.EVALUATION, start)
            yield self.sample(params, task, verifier, key, tally, choose, size)


def _as_planned(tally: Tally, count: int) -> np.ndarray:
    return tally.fill(tally.planned, count)


def _until_success(tally: Tally, count: int) -> np.ndarray:
    """Fills the slots from the unsolved questions, the least tried first."""
    ahead = tally.sizes[:, None] + np.arange(count)
    group, rollout = np.nonzero((ahead < tally.planned[:, None]) & (tally.successes == 0)[:, None])
    return group[np.argsort(ahead[group, rollout], kind="stable")][:count]
