"""A program for each process of a test, which has several virtual devices."""

from adaroll_jax import Reuse, train
from adaroll_jax.cli import cluster
from tests.runs import process_arguments, quick_config

SETTINGS = ["Run.lag = 1", "Run.eval_every = 4", "Sampling.slots = 8", "Allocation.group_size = 4"]
SETTINGS += ["Optimizer.learning_rate = 0.01"]

if __name__ == "__main__":
    given = process_arguments()
    with cluster.joined(given):
        reuse = Reuse()
        for name, steps in [("unbroken", 4), ("resumed", 2), ("resumed", 4)]:
            config = quick_config(
                given.model, *SETTINGS, "Mesh.sampling = 2", f"Run.steps = {steps}"
            )
            train(config, given.workdir / name, reuse=reuse)
