"""Randomness by address: a function of the seed and the step, with no state to save."""

import enum

import numpy as np


class Stream(enum.IntEnum):
    """What a random number is for. Each use has numbers of its own."""

    TRAINING = 0
    EVALUATION = 1
    WARM_START = 2
    SKIPPING = 3  # and 4 is the allocators'


def uniform_draws(seed: int, stream: Stream, step: int, count: int) -> np.ndarray:
    """[count], from 0 to below 1."""
    return np.random.RandomState([seed, stream, step]).random_sample(count)
