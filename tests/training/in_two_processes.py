"""A program that each of two processes runs. A test makes the same runs in one."""

from adaroll_jax import InputError, train
from adaroll_jax.cli import cluster
from tests.quick_runs import REUSE, process_arguments, quick_config
from tests.scripted import scripted_gradient, scripting

# Prompts of one length, since each width is another program to compile.
ROWS = [{"question": f"{n}+0", "answer": n} for n in range(10, 90)]
SOURCE = "Data.source = 'python:tests.training.in_two_processes:ROWS'"
# 3 slots do not divide between two devices, and a step's last rollouts leave one of them idle.
SETTINGS = ["Sampling.slots = 3", "Allocation.group_size = 4", "Run.eval_every = 0", SOURCE]


class ThreeTurns:
    def __init__(self, row):
        self.question, self.replies = row["question"], []

    def prompt(self):
        return self.question

    def step(self, reply):
        self.replies.append(reply)
        return f"{len(reply)} + 2" if len(self.replies) < 3 else len("".join(self.replies)) / 10


def run(model, folder, *changes, **objects):
    return train(quick_config(model, *SETTINGS, *changes), folder, reuse=REUSE, **objects)


@scripting()
def refitting(model, folder, steps=8, seed=0):
    changes = ["Allocation.refit_every = 2", "Allocation.max_group = 8", "Run.eval_every = 50"]
    changes += [f"Run.steps = {steps}", f"Run.seed = {seed}", "Run.checkpoint_every = 0"]
    return run(model, folder, *changes)


@scripted_gradient()
def episodes(model, folder, *more):
    changes = ["Data.reward = None", "Sampling.max_episode_tokens = 48", "Run.steps = 2"]
    changes += ["Allocation.batch_size = 2"]
    return run(model, folder, *changes, *more, environment=ThreeTurns)


@scripting()
def endless(model, folder, steps=1000):
    changes = ["Allocation.strategy = 'auto'", "Run.checkpoint_every = 0", f"Run.steps = {steps}"]
    return run(model, folder, *changes)


if __name__ == "__main__":
    given = process_arguments()
    with cluster.joined(given):
        try:
            refitting(given.model, given.workdir / "differing", seed=given.process_id)
        except InputError as error:
            print(error)
        refitting(given.model, given.workdir / "refitting")
        episodes(given.model, given.workdir / "episodes")
        endless(given.model, given.workdir / "endless")  # until the test sends a signal
