"""A program for each process of a test, which has several virtual devices."""

import shutil

from adaroll_jax import Reuse, train
from adaroll_jax.base import hosts
from adaroll_jax.cli import cluster
from tests.quick_runs import process_arguments, quick_config
from tests.training.in_two_processes import SOURCE

# Replies are short and micro-batches small, since each shape is another program to compile.
SETTINGS = ["Run.lag = 1", "Run.eval_every = 4", "Sampling.slots = 8", "Allocation.group_size = 4"]
SETTINGS += ["Optimizer.learning_rate = 0.01", "Sampling.max_new_tokens = 2"]
SETTINGS += ["Optimizer.micro_batch = 2", SOURCE]


def as_if_stopped_at_step_2(whole, copy):
    shutil.rmtree(shutil.copytree(whole, copy) / "checkpoints/4")


if __name__ == "__main__":
    given = process_arguments()
    unbroken, resumed = given.workdir / "unbroken", given.workdir / "resumed"
    with cluster.joined(given):
        config, reuse = quick_config(given.model, *SETTINGS, "Mesh.sampling = 2"), Reuse()
        train(config, unbroken, reuse=reuse)
        hosts.on_leader(lambda: as_if_stopped_at_step_2(unbroken, resumed))
        train(config, resumed, reuse=reuse)
