"""An engine and a gradient that run no model, for tests of all that lies above them.

`python -m tests.scripted` is the `adaroll` command with both in place.
"""

import contextlib
import functools
import sys
from unittest import mock

import jax
import numpy as np

from adaroll_jax import Completion, Engine
from adaroll_jax.cli.main import main
from adaroll_jax.grpo.gradient import Computed

DIGITS = range(7, 17)  # in the tokenizer of tests/models.py


@functools.cache
def batch_key(seed, stream, step):
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), step)
    return np.asarray(jax.random.key_data(key)).tolist()


class ScriptedEngine(Engine):
    """A reply is random digits and a stop token, by its job's seed. Each digit takes a step."""

    def __init__(self, capacity, events=None):
        self.capacity, self.events = capacity, [] if events is None else events

    @classmethod
    def in_place_of_pages(cls, programs, sizes):
        return cls(sizes.slots)

    def load(self, params):
        self.running, self.slot_steps = [], 0

    def submit(self, jobs):
        for job in jobs:
            rng = np.random.default_rng([*batch_key(*map(int, job.seed[:3])), *job.seed[3:5]])
            steps = int(rng.integers(1, job.max_tokens + 1))
            tokens = [*rng.choice(DIGITS, job.max_tokens - 1)[:steps], job.stop_ids[0]]
            self.running.append((steps, Completion(job, tokens, np.zeros(len(tokens)))))
        assert len(self.running) <= self.capacity

    def step(self):
        self.events.append("decoded")
        self.slot_steps += self.capacity
        ended = [completion for left, completion in self.running if left == 1]
        self.running = [(left - 1, completion) for left, completion in self.running if left > 1]
        return ended


class ScriptedGradient:
    """Each weight's gradient follows from the minibatch, so a run's weights show its history."""

    batches = None

    def __init__(self, *_):
        pass

    def __call__(self, params, frozen, batch, first=False, teacher=None):
        self.batches.append(batch)
        mean = np.abs(batch.rows.advantage).mean() + batch.rows.tokens.mean() / 10
        gradient = jax.tree.map(lambda x: np.full(x.shape, mean, np.float32), params)
        return Computed(
            dict.fromkeys(["loss", "logprob_gap", "clipped_tokens", "trained_tokens"], 0),
            gradient,
            np.full(batch.rows.tokens.shape, -1.0),
            None,
        )


def scripted_engine():
    return mock.patch("adaroll_jax.sampling.sampler.PagedEngine", ScriptedEngine.in_place_of_pages)


@contextlib.contextmanager
def scripted_gradient():
    """Gives a list, which grows by each `Minibatch` that is learnt from."""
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
