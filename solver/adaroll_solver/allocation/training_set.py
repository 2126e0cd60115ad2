"""What an allocator knows of the questions before it has asked any."""

import functools
from dataclasses import dataclass

import numpy as np

# A run's other streams of randomness have the numbers from 1 to 3.
_ORDER_STREAM, _ALLOCATOR_STREAM = 0, 4


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """What an allocator knows about the questions: their number, their cost and the run's seed.

    Attributes:
        size: the number of questions. They are numbered from 0.
        seed: the run's seed, which `shuffled` and `random` draw from.
        prompt_tokens: the prompt tokens that are computed when a question's group opens, as one
            number for each question or one for all.
        rollout_tokens: a guess at a rollout's length, for use until some have been seen.
    """

    size: int
    seed: int = 0
    prompt_tokens: np.ndarray | float = 0.0
    rollout_tokens: float = 1.0

    def shuffled(self, step: int, count: int) -> np.ndarray:
        """The questions that plain GRPO would ask at `step`, if it asked `count` in each step."""
        return batch_at(self.seed, _ORDER_STREAM, step, count, self.size)

    def in_order(self, start: int, count: int) -> np.ndarray:
        """The `count` questions that follow the first `start` in plain GRPO's order."""
        return _in_order(self.seed, _ORDER_STREAM, start, count, self.size)

    def random(self, step: int) -> np.random.RandomState:
        """A generator that depends only on the seed and `step`, so a resumed run repeats it."""
        return np.random.RandomState([self.seed, _ALLOCATOR_STREAM, step])


def batch_at(seed: int, stream: int, step: int, batch_size: int, questions: int) -> np.ndarray:
    """The questions [B] of `step` (from 1). Each epoch is a new shuffle of them all."""
    return _in_order(seed, stream, (step - 1) * batch_size, batch_size, questions)


def _in_order(seed: int, stream: int, start: int, count: int, questions: int) -> np.ndarray:
    indices = (divmod(i, questions) for i in range(start, start + count))
    return np.array([_shuffle(seed, stream, epoch, questions)[i] for epoch, i in indices], np.int64)


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, stream: int, epoch: int, questions: int) -> np.ndarray:
    # NumPy promises that RandomState's streams never change, and makes no promise for Generator's.
    return np.random.RandomState([seed, stream, epoch]).permutation(questions)
