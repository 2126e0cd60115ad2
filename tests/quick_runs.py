"""A run that takes seconds: a random Llama, and a reward that it earns by chance."""

import argparse
import zlib
from pathlib import Path
from unittest import mock

from adaroll_jax import Reuse
from adaroll_jax.cli import cluster
from adaroll_jax.config.gin_loader import load_config
from adaroll_jax.data.arithmetic import arithmetic_rows
from adaroll_jax.data.question import Question
from adaroll_jax.data.rollout import Rollout, TokenSequence
from adaroll_jax.rewards.protocol import TrainerState

REUSE = Reuse()  # of every test in a process
ROWS = [row for _, row in arithmetic_rows()][::25]  # reading them all is slower than a run
SETTINGS = [
    "WarmStart.steps = 0",
    f"Data.source = 'python:{__name__}:ROWS'",
    f"Data.reward = '{__name__}:by_chance'",
    "Data.eval_size = 5",
    "Run.steps = 4",
    "Run.checkpoint_every = 2",
    "Run.eval_every = 2",
    "Allocation.strategy = 'adaroll'",
    "Allocation.batch_size = 4",
    "Optimizer.learning_rate = 3e-4",
]


def by_chance(response, answer):
    """An answer that ends in an odd digit is never earned; the others are, half of the time."""
    return int(answer) % 2 == 0 and zlib.crc32(response.encode()) % 2


def quick_settings(model, *changes):
    return [f"Model.source = {str(model)!r}", *SETTINGS, *changes]


def quick_config(model, *changes):
    return load_config("tiny", quick_settings(model, *changes))


def without_checkpoints():
    """For a run that nothing opens again. A save takes longer than all of its steps."""
    return mock.patch("adaroll_jax.runs.checkpoints.Checkpoints.save", return_value=None)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def untimed(result):
    rows = result.metrics + result.evaluations
    return [{name: x for name, x in row.items() if "seconds" not in name} for row in rows]


def replied(response, question="", tokens=(), **parts):
    """A rollout that is ready for its rewards. `question` may be only its answer."""
    question = Question("?", question, "") if isinstance(question, str) else question
    return Rollout(question, [TokenSequence([]).with_reply(tokens)], response=response, **parts)


def compared(grader, response, answer):
    """The maths grader's pending verdict."""
    return grader.start([replied(response, answer)], TrainerState())[0]


def process_arguments():
    """The command line of a program that each process of a test runs."""
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("workdir", type=Path)
    cluster.add_arguments(parser)
    return parser.parse_args()
