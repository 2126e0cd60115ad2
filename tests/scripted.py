"""An engine and a gradient that run no model, for tests of all that lies above them.

`python -m tests.scripted` is the `adaroll` command with both in place.
"""

import contextlib
import functools
import sys
from unittest import mock

import jax
import numpy as np

from adaroll_jax.cli.main import main
from adaroll_jax.sampling.engine import Finished

DIGITS = range(7, 17)  # in the tokenizer of tests/models.py


class ScriptedEngine:
    """A rollout is random digits, by its address. Each call of `advance` gives it one more."""

    def __init__(self, capacity, max_new_tokens, events=None):
        self.capacity, self.width = capacity, max_new_tokens
        self.events = [] if events is None else events

    @classmethod
    def in_place_of_slots(cls, programs, stops):
        return cls(programs.settings.slots, programs.settings.max_new_tokens)

    def open(self, request, timed):
        return ScriptedDecoding(self, np.asarray(jax.random.key_data(request.key)).tolist())


class ScriptedDecoding:
    def __init__(self, engine, key):
        self.engine, self.key, self.running, self.slot_steps = engine, key, [], 0

    def __len__(self):
        return len(self.running)

    def start(self, rollouts):
        width = self.engine.width
        for group, number in rollouts:
            rng = np.random.default_rng([*self.key, group, number])
            length = int(rng.integers(1, width + 1))
            tokens = rng.choice(DIGITS, width) * (np.arange(width) < length)
            rollout = Finished(group, number, tokens, np.zeros(width, np.float32), length, True)
            self.running.append((length, rollout))
        assert len(self) <= self.engine.capacity

    def advance(self):
        self.engine.events.append("decoded")
        self.slot_steps += self.engine.capacity
        ended = [rollout for left, rollout in self.running if left == 1]
        self.running = [(left - 1, rollout) for left, rollout in self.running if left > 1]
        return ended


class ScriptedGradient:
    """Each weight's gradient follows from the experience, so a run's weights show its history."""

    batches = None

    def __init__(self, *_):
        pass

    def __call__(self, params, reference, experience, frozen=None, anchor=None, first=False):
        self.batches.append(experience)
        mean = np.abs(experience.advantages).mean() + experience.tokens.mean() / 10
        gradient = jax.tree.map(lambda x: np.full(x.shape, mean, np.float32), params)
        return (
            dict.fromkeys(["loss", "logprob_gap", "clipped_tokens", "trained_tokens"], 0),
            gradient,
            np.full(experience.tokens.shape, -1.0),
        )


def scripted_engine():
    return mock.patch("adaroll_jax.sampling.sampler.SlotEngine", ScriptedEngine.in_place_of_slots)


@contextlib.contextmanager
def scripted_gradient():
    """Gives a list, which grows by each `Experience` that is learnt from."""
    with (
        mock.patch("adaroll_jax.grpo.update.Gradient", ScriptedGradient),
        mock.patch.object(ScriptedGradient, "batches", []) as batches,
    ):
        yield batches


def profiles_without_programs():
    """A profile would otherwise hold every program that earlier tests have compiled."""
    options = jax.profiler.ProfileOptions()
    options.enable_hlo_proto = False
    trace = functools.partial(jax.profiler.trace, profiler_options=options)
    return mock.patch("jax.profiler.trace", trace)


@contextlib.contextmanager
def scripting():
    with profiles_without_programs(), scripted_engine(), scripted_gradient() as batches:
        yield batches


def scripted_command(words):
    """A command line of `python -m adaroll_jax`, with this module in its place."""
    return [__name__ if word == "adaroll_jax" else word for word in words]


if __name__ == "__main__":
    with scripting():
        sys.exit(main())
