"""How much sooner a step of `tiny` ends under `Run.lag`, if its two halves take as long.

python -m experiments.speed.lag
"""

import tempfile
import time

import numpy as np

from adaroll_jax import Reuse, load_config, train
from experiments.tables import spread

SETTINGS = ["WarmStart.steps = 0", "Run.steps = 8", "Run.eval_every = 0", "Optimizer.updates = 16"]
SETTINGS += ["Allocation.strategy = 'uniform'"]


def medians(lag: int, wait: float, reuse: Reuse) -> dict[str, float]:
    """Of the steps' times, without the first and the last, which have less to overlap."""

    def slow(completions: list[str]) -> list[int]:
        time.sleep(wait)
        return [sum(text.encode()) % 2 for text in completions]

    with tempfile.TemporaryDirectory() as folder:
        config = load_config("tiny", [*SETTINGS, f"Run.lag = {lag}"])
        rows = train(config, folder, rewards=slow, reuse=reuse).metrics[1:-1]
    return {k: float(np.median([row[k] for row in rows])) for k in rows[0] if "seconds" in k}


if __name__ == "__main__":
    shared = Reuse()
    alone = medians(0, 0, shared)
    even = alone["update_seconds"] - alone["sampling_seconds"]
    times = np.array([[medians(x, even, shared)["seconds"] for x in (0, 1)] for _ in range(3)])
    print(f"Seconds a step: {spread(times[:, 0])} in turn, and {spread(times[:, 1])} with the lag.")
    print(f"That is {spread(times[:, 0] / times[:, 1])} times as fast.")
