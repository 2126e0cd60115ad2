"""From questions to graded rollouts, for a training step or an evaluation."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import jax
import numpy as np

from adaroll_jax.allocation.protocol import Tally
from adaroll_jax.allocation.uniform import fill_evenly
from adaroll_jax.checks import InputError
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Params
from adaroll_jax.progress import Progress
from adaroll_jax.randomness import Stream, sampling_key
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import Prompts
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.sampling.sampler import Choose, Sampler
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.tasks.reward import Verdict, Verifier
from adaroll_jax.tasks.task import Task

_shared_sampler = lru_cache(maxsize=16)(Sampler)  # so that a process's runs compile it once


class Generator:
    def __init__(
        self, model: BaseModel, sampling: Sampling, *, batch_size: int, longest_prompt: int
    ) -> None:
        positions = model.network.shape.max_positions
        if longest_prompt + sampling.max_new_tokens > positions:
            raise InputError(
                f"the longest prompt ({longest_prompt} tokens) and Sampling.max_new_tokens = "
                f"{sampling.max_new_tokens} pass the model's {positions} positions. "
                "Lower that, or Data.max_prompt_tokens."
            )
        self._tokenizer = model.tokenizer
        self.between_refills: Callable[[], None] = lambda: None  # may raise, to give a batch up
        self._batch_size, self._longest = batch_size, longest_prompt
        self.distribution = TokenDistribution(
            model.tokenizer.vocab_size, sampling.temperature, sampling.top_p
        )
        self._sampler = _shared_sampler(
            model.network, self.distribution, model.tokenizer.stop_ids, sampling
        )

    def sample(
        self, params: Params, task: Task, verifier: Verifier, key: jax.Array, choose: Choose
    ) -> tuple[Prompts, Rollouts]:
        """For one batch of questions."""

        def grade(question: int, completion: Sequence[int]) -> Verdict:
            response = self._tokenizer.decode_reply(completion)
            return verifier(response, task.questions[question].answer)

        def refill(tally: Tally, count: int) -> np.ndarray:
            self.between_refills()
            return choose(tally, count)

        prompts = Prompts.pad(task.prompts, max(self._batch_size, len(task)), self._longest)
        return prompts, self._sampler.sample(params, prompts, key, refill, grade)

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
        size = self._batch_size
        for start in progress.track("Evaluation", range(0, len(task), size)):
            batch = task.select(range(start, min(start + size, len(task))))
            wanted = np.where(np.arange(size) < len(batch), samples, 0)  # none for the padding
            choose = partial(_until_success if until_success else fill_evenly, group_size=wanted)
            key = sampling_key(seed, Stream.EVALUATION, start)
            yield self.sample(params, batch, verifier, key, choose)[1]


def _until_success(tally: Tally, count: int, *, group_size: np.ndarray) -> np.ndarray:
    """Fills the slots from the unsolved questions, the least tried first."""
    ahead = tally.sizes[:, None] + np.arange(count)
    question, rollout = np.nonzero((ahead < group_size[:, None]) & (tally.successes == 0)[:, None])
    return question[np.argsort(ahead[question, rollout], kind="stable")][:count]
