"""Randomness by address: a function of the seed and the step, with no state to save."""

import enum
import functools

import jax
import numpy as np


class Stream(enum.IntEnum):
    TRAINING = 0
    EVALUATION = 1
    WARM_START = 2


def sampling_key(seed: int, stream: Stream, step: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), int(stream)), step)


def batch_at(seed: int, stream: Stream, step: int, batch_size: int, questions: int) -> np.ndarray:
    """The questions [B] of `step` (from 1). Each epoch is a new shuffle of them all."""
    places = (divmod(i, questions) for i in range((step - 1) * batch_size, step * batch_size))
    return np.array([_shuffle(seed, stream, epoch, questions)[i] for epoch, i in places])


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, stream: Stream, epoch: int, questions: int) -> np.ndarray:
    # NumPy promises that RandomState's streams never change, and makes no promise for Generator's.
    return np.random.RandomState([seed, stream, epoch]).permutation(questions)
