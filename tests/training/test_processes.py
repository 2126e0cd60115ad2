"""Two real processes on loopback, with one CPU device each."""

import argparse
import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from adaroll_jax import train
from adaroll_jax.cli.cluster import joined
from adaroll_jax.runs.folder import RunFolder
from experiments.robustness.kill_and_resume import command, started
from tests.cli.commands import adaroll
from tests.quick_runs import quick_config, quick_settings
from tests.scripted import scripted_command
from tests.training import in_two_processes

SETTINGS = [*in_two_processes.SETTINGS, "Allocation.strategy = 'until_solved'", "Run.steps = 1000"]
SETTINGS += ["Sampling.max_new_tokens = 1", "Optimizer.micro_batch = 2"]  # one shape of update


def schedule_as(policy):
    """For this thread and the processes that it starts, where the system allows it."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, getattr(os, policy), os.sched_param(0))


@contextlib.contextmanager
def pair(words, count=2, **options):
    """Their threads preempt no other on waking. With few cores, collectives are then faster."""
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    schedule_as("SCHED_BATCH")
    try:
        with started(*[words] * count, cwd=Path(__file__).parents[2], **options) as processes:
            yield processes
    finally:
        schedule_as("SCHED_OTHER")


def ends(processes, seconds=300):
    outputs = [process.communicate(timeout=seconds)[0] for process in processes]
    return [process.returncode for process in processes], outputs


def reach(folder, step, processes):
    deadline = time.monotonic() + 300
    while len(RunFolder(folder).metrics.rows()) < step:
        assert time.monotonic() < deadline, "the processes hang"
        assert all(process.poll() is None for process in processes), ends(processes)
        time.sleep(0.02)


def outcomes(rows):
    return [(row["step"], row["group_sizes"], row["successes"], row["reward"]) for row in rows]


@pytest.fixture(scope="module")
def killed(llama_folder, tmp_path_factory):
    """A run whose second process stalled and was later killed, with the first's status and text."""
    folder = tmp_path_factory.mktemp("killed")
    with pair(command(folder, quick_settings(llama_folder, *SETTINGS))) as processes:
        reach(folder, 1, processes)
        processes[1].send_signal(signal.SIGSTOP)
        time.sleep(1)
        processes[1].send_signal(signal.SIGCONT)
        reach(folder, 4, processes)
        processes[1].kill()
        (status,), (output,) = ends(processes[:1], seconds=60)
    return folder, status, output


@pytest.mark.slow
def test_two_processes_train_as_one_does_through_a_stall_and_a_sigkill(
    killed, llama_folder, tmp_path
):
    folder, status, output = killed
    assert status == 1
    assert "another process has stopped" in output

    rows, copy = RunFolder(folder).metrics.rows(), shutil.copytree(folder, tmp_path / "two")
    changes = f"Run.steps = {len(rows) + 2}", "Run.checkpoint_every = 0"
    config = quick_config(llama_folder, *SETTINGS, *changes)
    alone, resumed_alone = (train(config, x).metrics for x in (tmp_path / "one", copy))
    assert resumed_alone[:2] == rows[:2]  # with their times, so it did not start again
    for log, expected in ((rows, alone[:-2]), (resumed_alone, alone)):
        assert outcomes(log) == outcomes(expected)
        norms = [[row["grad_norm"] for row in x] for x in (log, expected)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    assert len({tuple(row["group_sizes"]) for row in alone}) > 2


@pytest.fixture(scope="module")
def from_python(llama_folder, tmp_path_factory):
    """The folder and the outputs of `in_two_processes`, whose runs share one slow start."""
    folder = tmp_path_factory.mktemp("two")
    in_two_processes.refitting(llama_folder, folder / "refitting", steps=3)
    with pair([sys.executable, "-m", in_two_processes.__name__, llama_folder, folder]) as processes:
        reach(folder / "endless", 3, processes)
        processes[1].terminate()  # one alone, and not the one that logs
        statuses, outputs = ends(processes)
    assert statuses == [143, 143], outputs
    return folder, outputs


@pytest.mark.slow
def test_a_sigterm_to_one_process_saves_the_last_step_of_both(from_python, llama_folder, tmp_path):
    folder, outputs = from_python
    rows = RunFolder(folder / "endless").metrics.rows()
    assert f"with step {len(rows)} saved" in outputs[0]
    resumed, alone = (
        in_two_processes.endless(llama_folder, x, len(rows) + 2).metrics
        for x in (folder / "endless", tmp_path)
    )
    assert resumed[:-2] == rows
    assert outcomes(resumed) == outcomes(alone)
    assert {row["allocator"] for row in rows} == {"auto"}


@pytest.mark.slow
def test_processes_with_different_settings_all_say_so(from_python):
    folder, outputs = from_python
    assert all("differ in Run.seed" in output for output in outputs)
    assert not (folder / "differing").exists()


@pytest.mark.slow
def test_two_processes_go_on_with_the_run_of_one_and_refit_and_evaluate_as_it_would(
    from_python, llama_folder, tmp_path
):
    folder, outputs = from_python
    two = RunFolder(folder / "refitting")
    alone = in_two_processes.refitting(llama_folder, tmp_path)
    assert "Resuming after step 3" in outputs[0]
    assert outcomes(two.metrics.rows()) == outcomes(alone.metrics)
    assert len({str(row["prior"]) for row in alone.metrics[3:]}) > 1
    assert two.evaluations.rows()[-1] == alone.evaluations[-1]


@pytest.mark.slow
def test_two_processes_play_the_episodes_that_one_does(from_python, llama_folder, tmp_path):
    alone = in_two_processes.episodes(llama_folder, tmp_path).metrics
    assert outcomes(RunFolder(from_python[0] / "episodes").metrics.rows()) == outcomes(alone)
    assert alone[0]["turns"] == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--coordinator 127.0.0.1:1", "go together"),
        ("--coordinator 127.0.0.1 --num-processes 2 --process-id 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --num-processes 2 --process-id 2", "below --num-processes"),
    ],
)
def test_bad_flags_are_refused_before_connecting(tmp_path, flags, cause):
    status, _, errors = adaroll("train", "tiny", "--workdir", tmp_path, *flags.split())
    assert (status, cause in errors) == (2, True)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it needs Linux")
def test_a_save_that_fails_on_one_process_stops_both_long_before_orbaxs_deadline(
    killed, llama_folder, tmp_path
):
    folder = shutil.copytree(killed[0], tmp_path / "run")
    with pair(
        scripted_command(command(folder, quick_settings(llama_folder, *SETTINGS)))
    ) as processes:
        reach(folder, len(RunFolder(folder).metrics.rows()) + 1, processes)
        resource.prlimit(processes[1].pid, resource.RLIMIT_FSIZE, (1000, 1000))
        statuses, outputs = ends(processes, seconds=90)
    assert statuses == [1, 1], outputs
    assert "Resuming after step" in outputs[0]
    assert all("cannot save a checkpoint" in output for output in outputs)


@pytest.mark.parametrize("has_own_cache", [False, True])
def test_accelerator_hosts_share_compiled_programs_in_the_runs_folder(
    monkeypatch, tmp_path, has_own_cache
):
    folder = None if has_own_cache else str(tmp_path / "compiled")
    if not has_own_cache:
        monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    settings = {}
    monkeypatch.setenv("XLA_FLAGS", "")  # so that it is put back
    monkeypatch.setattr("jax.distributed.initialize", lambda **_: None)
    monkeypatch.setattr("jax.process_count", lambda: 2)
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr("jax.config.update", settings.__setitem__)
    monkeypatch.setattr("adaroll_jax.base.hosts.gather", lambda _: None)
    flags = {"coordinator": "127.0.0.1:1", "num_processes": 2, "process_id": 0}
    with joined(argparse.Namespace(**flags, workdir=tmp_path)):
        assert settings.get("jax_compilation_cache_dir") == folder
