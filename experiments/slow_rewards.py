"""What 256 rewards that each wait 0.2 s add to a step of `tiny`: a table of docs/measurements.md.

python -m experiments.slow_rewards
"""

import os

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import asyncio
import statistics
import time

from adaroll_jax import Reuse, load_config
from adaroll_jax.base.progress import Progress
from adaroll_jax.config.components import Objects
from adaroll_jax.training.trainer import Trainer

WAIT, STEPS = 0.2, 3
# An untrained model, whose rollouts end at many different times.
LONG = [
    "WarmStart.steps = 0",
    "Sampling.max_new_tokens = 64",
    "Sampling.stop = ['a', 'b', 'c', 'd']",
]
ARMS = {
    "uniform": ["Allocation.strategy = 'uniform'"],
    "the curriculum": ["Allocation.strategy = 'curriculum'"],
    "AdaRoll": [],
    "AdaRoll, long rollouts": LONG,
    "the same, with `Data.reward_lag = 64`": [*LONG, "Data.reward_lag = 64"],
}


def instant(response: str, answer: str) -> bool:
    return response == answer


def blocking(response: str, answer: str) -> bool:
    time.sleep(WAIT)
    return response == answer


async def awaiting(response: str, answer: str) -> bool:
    await asyncio.sleep(WAIT)
    return response == answer


def main() -> None:
    reuse = Reuse()
    for name, settings in ARMS.items():
        config = load_config("tiny", ["Allocation.strategy = 'adaroll'", *settings])
        trainers = [
            Trainer(config, Objects(rewards=x), reuse) for x in (instant, blocking, awaiting)
        ]
        seconds = []
        for trainer in trainers[:1] + trainers:  # all take the same steps, so the first compiles
            state, own = trainer.initial_state(Progress()), []
            for _ in range(STEPS):
                state, metrics, _ = trainer.step(state)
                own.append(metrics["seconds"])
            seconds.append(own)
        _, base, *slow = seconds
        added = [[x - y for x, y in zip(times, base, strict=True)] for times in slow]
        cells = [f"{statistics.median(x):.2f} ({min(x):.2f} to {max(x):.2f})" for x in added]
        print(f"| {name} | {statistics.median(base):.2f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
