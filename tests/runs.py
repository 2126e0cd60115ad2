"""A run that takes seconds: a random Llama, and a reward that it earns by chance."""

import zlib

from adaroll_jax.config.gin_loader import load_config

SETTINGS = [
    "WarmStart.steps = 0",
    f"Data.reward = '{__name__}:by_chance'",
    "Data.eval_size = 5",
    "Run.steps = 4",
    "Run.checkpoint_every = 2",
    "Run.eval_every = 2",
    "Allocation.strategy = 'adaroll'",  # under "auto", random replies would never be allocated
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


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def untimed(result):
    rows = result.metrics + result.evaluations
    return [{name: x for name, x in row.items() if "seconds" not in name} for row in rows]
