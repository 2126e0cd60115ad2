import contextlib
import errno
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import chex
import numpy as np
import pytest

from adaroll_jax import train
from adaroll_jax.grpo.update import Update
from adaroll_jax.runs.checkpoints import Checkpoints
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.training.trainer import Trainer
from experiments.robustness.kill_and_resume import command, differences, kill_repeatedly
from tests import quick_runs
from tests.cli.test_train import run
from tests.quick_runs import quick_config, quick_settings
from tests.scripted import scripted_command, scripting


@pytest.fixture(scope="module")
def unbroken(llama_folder, tmp_path_factory):
    with scripting():
        train(quick_config(llama_folder), folder := tmp_path_factory.mktemp("unbroken"))
    return folder


def saved_steps(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.slow
def test_a_run_that_is_killed_ends_as_an_unbroken_one(
    llama_folder, tmp_path, scripted, monkeypatch
):
    monkeypatch.setattr(f"{command.__module__}.command", lambda *x: scripted_command(command(*x)))
    monkeypatch.chdir(Path(__file__).parents[2])
    changes = [
        "Run.checkpoint_every = 1",
        "Run.eval_every = 3",
        "Allocation.history_discount = 0.5",
        "Allocation.max_group = 12",
    ]
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    endless = quick_settings(llama_folder, *changes, "Run.steps = 999")
    # A kill must leave a checkpoint half written, and now and then a save ends just before it.
    assert any(kill_repeatedly(broken, endless, 2, seed, most_steps=3) for seed in range(3))
    steps = len(RunFolder(broken).metrics.rows()) + 2
    for folder in (broken, whole):
        train(quick_config(llama_folder, *changes, f"Run.steps = {steps}"), folder)
    assert differences(broken, whole) == []

    train(quick_config(llama_folder, *changes, f"Run.steps = {steps + 1}"), whole)
    assert {"metrics.jsonl", ".step"} < set(differences(broken, whole))


# An evaluation grades 40 rollouts, and a step 32.
@pytest.mark.parametrize(
    ("graded", "saved"),
    [(5, 0), (80, 1), (110, 2), (215, 4)],
    ids=["first evaluation", "step 2", "its evaluation", "last evaluation"],
)
def test_sigterm_saves_the_last_whole_step(
    unbroken, llama_folder, tmp_path, scripted, monkeypatch, graded, saved
):
    reward, calls = quick_runs.by_chance, []

    def signalling(response, answer):
        calls.append(response)
        if len(calls) == graded:
            signal.raise_signal(signal.SIGTERM)
        return reward(response, answer)

    monkeypatch.setattr(quick_runs, "by_chance", signalling)
    with pytest.raises(SystemExit, match="143"):
        train(quick_config(llama_folder), tmp_path)
    assert saved_steps(tmp_path)[-1] == str(saved)
    assert len(calls) < graded + 16  # it did not finish what it was sampling
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    train(quick_config(llama_folder), tmp_path)
    assert differences(tmp_path, unbroken) == []


@contextlib.contextmanager
def files_limited_to(size):
    """The system then fails a write part of the way through, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("size", "cause"), [(20_000, "cannot save a checkpoint"), (None, "metrics.jsonl")]
)
def test_a_full_disk_is_named_and_loses_nothing_saved(
    unbroken, llama_folder, tmp_path, scripted, size, cause
):
    train(quick_config(llama_folder, "Run.steps = 2"), tmp_path)
    if not size:  # the log is made the largest file, with no room for another line
        log = tmp_path / "metrics.jsonl"
        log.write_text(log.read_text().replace('"loss"', f'"more_seconds": "{"0" * 2000}", "loss"'))
        size = log.stat().st_size + 1
    with files_limited_to(size):  # step 4's save is the last, and in the background
        status, _, errors = run("tiny", tmp_path, quick_settings(llama_folder))
    assert status == 1
    assert cause in errors.splitlines()[-1]
    assert os.strerror(errno.EFBIG) in errors.splitlines()[-1]
    assert "Resuming after step 2" in run("tiny", tmp_path, quick_settings(llama_folder))[2]
    assert differences(tmp_path, unbroken) == []


def test_a_failed_background_save_ends_the_run_before_the_next(llama_folder, tmp_path, scripted):
    changes = ["Run.keep_checkpoints = 1", "Run.eval_every = 0", "Run.checkpoint_every = 10"]
    train(quick_config(llama_folder, *changes, "Run.steps = 9"), tmp_path)
    for log in tmp_path.glob("*.jsonl"):
        log.write_text("")  # so that the limit stops the checkpoint alone
    longer = quick_config(llama_folder, *changes, "Run.steps = 19")
    # The limit is below the largest array, however the arrays are grouped into files.
    with files_limited_to(10_000), pytest.raises(OSError, match="cannot save a checkpoint"):
        train(longer, tmp_path, callbacks=[lambda _: time.sleep(1.5)])  # or the steps outrun it
    assert len(RunFolder(tmp_path).metrics.rows()) < 10
    assert "9" in saved_steps(tmp_path)


def test_a_half_written_checkpoint_is_named_and_passed_over(
    unbroken, llama_folder, tmp_path, scripted
):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    half = (folder / "checkpoints/4").rename(folder / "checkpoints/4.orbax-checkpoint-tmp")
    shutil.rmtree(half / "state/d")
    status, _, errors = run("tiny", folder, quick_settings(llama_folder))
    assert (status, f"{half} was only half written" in errors) == (0, True)
    assert saved_steps(folder) == ["2", "4"]
    assert differences(folder, unbroken) == []


def test_a_step_whose_gradient_is_not_finite_is_skipped_and_reported(
    llama_folder, tmp_path, monkeypatch, caplog
):
    def infinite(self, *arguments):
        batch = prepared(self, *arguments)
        return batch.having(advantage=np.append(np.inf, np.zeros(31)))

    prepared = Update.prepared
    train(quick_config(llama_folder, "Run.steps = 1"), tmp_path)
    monkeypatch.setattr(Update, "prepared", infinite)
    config = quick_config(llama_folder, "Run.steps = 2")
    assert train(config, tmp_path).metrics[1]["grad_norm"] is None
    assert "Step 2 made no update" in caplog.text
    with Checkpoints(tmp_path / "checkpoints", keep=None) as checkpoints:
        before, after = (checkpoints.weights(x, Trainer(config).model.network) for x in (1, 2))
    chex.assert_trees_all_equal(before, after)


@pytest.mark.parametrize("stop", [1, 2], ids=["mid-epoch", "at an epoch's end"])
def test_a_resume_anywhere_in_an_epoch_is_exact(llama_folder, tmp_path, scripted, stop):
    rows = [f'{{"question": "{n}+1", "answer": {2 * n}}}\n' for n in range(8)]
    (tmp_path / "rows.jsonl").write_text("".join(rows))
    (tmp_path / "held.jsonl").write_text('{"question": "9+9", "answer": 18}')
    changes = [f"Data.source = '{tmp_path}/rows.jsonl'", "Allocation.history_discount = 0.5"]
    changes += [f"Data.eval_source = '{tmp_path}/held.jsonl'", "Run.eval_every = 0"]
    changes += ["Allocation.max_group = 12", "Run.checkpoint_every = 0"]
    for folder, steps in (("broken", stop), ("broken", 4), ("whole", 4)):
        train(quick_config(llama_folder, *changes, f"Run.steps = {steps}"), tmp_path / folder)
    assert differences(tmp_path / "broken", tmp_path / "whole") == []
