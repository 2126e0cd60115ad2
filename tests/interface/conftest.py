import contextlib
import itertools

import pytest

from adaroll_jax import train
from tests.cli.commands import without_pictures
from tests.runs import quick_config, without_checkpoints

ROWS = [{"question": f"{n}+{n}", "n": n, "digits": [n % 10, 7]} for n in range(30)]
NO_EVALUATION = "Run.eval_every = 0"


@pytest.fixture(autouse=True)
def _without_work_that_nothing_checks():
    with without_pictures():
        yield


@pytest.fixture
def run(llama_folder, tmp_path, scripted):
    """`train` on the scripted engine, in a new folder and with no save unless one is named."""
    numbers = itertools.count()

    def run(*changes, folder=None, data=ROWS, **objects):
        config = quick_config(
            llama_folder, "Data.reward = None", "Run.checkpoint_every = 0", *changes
        )
        with contextlib.nullcontext() if folder else without_checkpoints():
            return train(config, tmp_path / (folder or str(next(numbers))), data=data, **objects)

    return run


@pytest.fixture
def seen(run):
    """The rollouts of a run's one step."""

    def seen(*changes, **objects):
        steps = []
        run("Run.steps = 1", NO_EVALUATION, *changes, callbacks=[steps.append], **objects)
        return steps[0].rollouts

    return seen
