"""What 256 rewards that each wait 0.2 s add to a step of `tiny`.

python -m experiments.robustness.slow_rewards
"""

import asyncio
import tempfile
import time

import numpy as np

from adaroll_jax import Reuse, load_config, train
from experiments.tables import print_table, spread

WAIT = 0.2
ADAROLL = "Allocation.strategy = 'adaroll'"
# An untrained model, whose rollouts end at many different times.
LONG = ["WarmStart.steps = 0", "Sampling.max_new_tokens = 64", f"Sampling.stop = {list('abcd')}"]
ARMS = {
    "uniform": ["Allocation.strategy = 'uniform'"],
    "the curriculum": ["Allocation.strategy = 'curriculum'"],
    "AdaRoll": [ADAROLL],
    "AdaRoll, long rollouts": [ADAROLL, *LONG],
    "the same, with `Data.reward_lag = 64`": [ADAROLL, *LONG, "Data.reward_lag = 64"],
}


def instant(response: str, answer: str) -> bool:
    return response == answer


def blocking(response: str, answer: str) -> bool:
    time.sleep(WAIT)
    return response == answer


async def awaiting(response: str, answer: str) -> bool:
    await asyncio.sleep(WAIT)
    return response == answer


def seconds_added(settings: list[str], reuse: Reuse) -> list[str]:
    config = load_config("tiny", ["Run.steps = 3", "Run.eval_every = 0", *settings])
    config, seconds = config.replace({"Data.reward_workers": 256}), []
    for reward in (instant, instant, blocking, awaiting):  # the same steps, so the first compiles
        with tempfile.TemporaryDirectory() as folder:
            result = train(config, folder, rewards=reward, reuse=reuse)
        seconds.append([row["seconds"] for row in result.metrics])
    _, base, *slow = np.array(seconds)
    return [f"{np.median(base):.2f}", *(spread(times - base) for times in slow)]


if __name__ == "__main__":
    shared = Reuse()
    rows = ([name, *seconds_added(settings, shared)] for name, settings in ARMS.items())
    print_table(["Allocator", "A step, s", "Added by sleeping", "Added by `async`"], rows)
