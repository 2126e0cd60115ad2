"""Where the gradient's noise comes from, on `tiny` after its warm start.

    python -m experiments.study.noise

Each batch of questions is sampled twice at the same weights. What the two gradients do not share
is the rollouts' noise, which an allocator can lower. What they share beyond the mean comes from
which questions were drawn, which it cannot.
"""

import os

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import numpy as np
from jax.flatten_util import ravel_pytree

from adaroll_jax.base.progress import Progress
from adaroll_jax.base.randomness import Stream, sampling_key
from adaroll_jax.training.trainer import Trainer
from adaroll_solver.allocation.driver import AllocatorStep
from experiments.study.configs import arm_config

ARMS = [
    "uniform",
    "uniform-2x",
    "mixed",
    "solved",
    "sum_advantage",
    "mixed+by_rollout",
    "uniform+wide",
    "uniform+centered",
    "least_noise+centered",
]
SEEDS, BATCHES = (100, 101), 60


def gradients(trainer: Trainer) -> np.ndarray:
    """[batches, 2, weights]."""
    state, seed, found = trainer.initial_state(Progress()), trainer.config.run.seed, []
    for draw in range(2 * BATCHES):
        step = AllocatorStep(trainer.allocator, state.allocator, trainer.questions, draw // 2 + 1)
        rollouts = trainer.sample(state, step, sampling_key(seed, Stream.TRAINING, draw))
        batch = trainer.batch(rollouts, step.finish(trainer.outcomes(rollouts))[1], step.rule)
        found.append(ravel_pytree(trainer.update.gradient(state.learner.params, None, batch)[1])[0])
    return np.reshape(found, (BATCHES, 2, -1))


def noise_over_signal(pairs: np.ndarray) -> tuple[float, float]:
    """Of the questions and of the rollouts. Each coordinate is scaled as Adam would scale it."""
    pairs = pairs / (np.sqrt((pairs**2).mean(axis=(0, 1))) + 1e-8)
    means = pairs.mean(axis=1)
    rollouts = ((pairs[:, 0] - pairs[:, 1]) ** 2).mean(axis=0).sum() / 2
    between = means.var(axis=0, ddof=1).sum()
    signal = (means.mean(axis=0) ** 2).sum() - between / len(pairs)
    return (between - rollouts / 2) / signal, rollouts / signal


def main() -> None:
    print("| Arm | From the questions | From the rollouts | Both |\n| --- | --- | --- | --- |")
    found = {
        (seed, arm): noise_over_signal(
            gradients(Trainer(arm_config("tiny", arm, f"Run.seed = {seed}")))
        )
        for seed in SEEDS
        for arm in ARMS
    }
    for arm in ARMS:
        parts = np.array([found[seed, arm] for seed in SEEDS])
        cells = (", ".join(f"{x:.1f}" for x in column) for column in (*parts.T, parts.sum(axis=1)))
        print(f"| `{arm}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
