"""Two real processes on loopback, with one CPU device each."""

import argparse
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

from adaroll_jax import train
from adaroll_jax.cli.cluster import joined
from adaroll_jax.runs.folder import RunFolder
from experiments.robustness.kill_and_resume import command, started
from tests.cli.commands import adaroll
from tests.runs import quick_config, quick_settings

pytestmark = pytest.mark.slow

# 3 slots do not divide between two devices, and a step's last rollouts leave one of them idle.
SETTINGS = ["Sampling.slots = 3", "Run.steps = 1000", "Allocation.refit_every = 2"]
SETTINGS += ["Run.eval_every = 0", "Run.checkpoint_every = 2"]
SETTINGS += ["Allocation.group_size = 4", "Allocation.max_group = 8"]


def pair(folder, *changes, second=()):
    own = command(folder, quick_settings("tiny", *SETTINGS, *changes))
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return started(own, [*own, *second], cwd=Path(__file__).parents[2], **output)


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


def test_two_processes_train_as_one_does_through_a_stall_a_death_and_a_sigterm(tmp_path):
    folder = tmp_path / "two"
    with pair(folder) as processes:
        reach(folder, 1, processes)
        processes[1].send_signal(signal.SIGSTOP)
        time.sleep(2)
        processes[1].send_signal(signal.SIGCONT)
        reach(folder, 4, processes)
        processes[1].kill()
        (status,), (output,) = ends(processes[:1], seconds=60)
    assert status != 0
    assert "another process has stopped" in output

    with pair(folder) as processes:
        reach(folder, len(RunFolder(folder).metrics.rows()) + 2, processes)
        processes[1].terminate()  # one alone, and not the one that logs
        statuses, outputs = ends(processes)
    rows = RunFolder(folder).metrics.rows()
    assert statuses == [143, 143], outputs
    assert "Resuming after step" in outputs[0]
    assert f"with step {len(rows)} saved" in outputs[0]

    config = quick_config("tiny", *SETTINGS, f"Run.steps = {len(rows) + 2}")
    alone, resumed_alone = (train(config, x).metrics for x in (tmp_path / "one", folder))
    assert outcomes(resumed_alone) == outcomes(alone)
    assert resumed_alone[: len(rows)] == rows
    assert len({tuple(row["group_sizes"]) for row in alone}) > 2
    norms = [[row["grad_norm"] for row in x] for x in (resumed_alone, alone)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)

    with pair(folder, f"Run.steps = {len(alone) + 1}", "Run.eval_every = 50") as processes:
        statuses, outputs = ends(processes)
    assert statuses == [0, 0], outputs
    assert [row["step"] for row in RunFolder(folder).evaluations.rows()] == [len(alone) + 1]


def test_the_default_resumes_exactly_on_two_processes_after_sigkill(tmp_path):
    changes = ["Allocation.strategy = 'auto'", "Allocation.refit_every = 0", "Run.steps = 40"]
    changes += ["Allocation.max_group = None", "Sampling.max_new_tokens = 1"]  # a low free entropy
    with pair(tmp_path / "two", *changes) as processes:
        reach(tmp_path / "two", 7, processes)
    killed = RunFolder(tmp_path / "two").metrics.rows()
    with pair(tmp_path / "two", *changes) as processes:
        statuses, outputs = ends(processes)
    assert (statuses, "Resuming after step" in outputs[0]) == ([0, 0], True), outputs
    alone = train(quick_config("tiny", *SETTINGS, *changes), tmp_path / "one").metrics
    assert outcomes(RunFolder(tmp_path / "two").metrics.rows()) == outcomes(alone)
    assert killed[-1]["allocator"] == alone[-1]["allocator"] == "until_solved"


def test_processes_with_different_settings_all_say_so(tmp_path):
    with pair(tmp_path / "run", second=["--gin_param", "Run.seed = 1"]) as processes:
        statuses, outputs = ends(processes)
    assert statuses == [2, 2]
    assert all("differ in Run.seed" in output for output in outputs)
    assert not (tmp_path / "run").exists()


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


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it needs Linux")
def test_a_save_that_fails_on_one_process_stops_both_long_before_orbaxs_deadline(tmp_path):
    with pair(tmp_path / "run") as processes:
        reach(tmp_path / "run", 3, processes)
        resource.prlimit(processes[1].pid, resource.RLIMIT_FSIZE, (1000, 1000))
        statuses, outputs = ends(processes, seconds=90)
    assert statuses == [1, 1], outputs
    assert all("cannot save a checkpoint" in output for output in outputs)


@pytest.mark.parametrize("has_own_cache", [False, True])
def test_accelerator_hosts_share_compiled_programs_in_the_runs_folder(
    monkeypatch, tmp_path, has_own_cache
):
    folder = None if has_own_cache else str(tmp_path / "compiled")
    settings = {}
    monkeypatch.setenv("XLA_FLAGS", "")  # so that it is put back
    monkeypatch.setattr("jax.distributed.initialize", lambda **_: None)
    monkeypatch.setattr("jax.process_count", lambda: 2)
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr("jax.config.update", settings.__setitem__)
    monkeypatch.setattr("adaroll_jax.base.hosts.gather", lambda _: None)
    flags = {"coordinator": "127.0.0.1:1", "num_processes": 2, "process_id": 0}
    with joined(argparse.Namespace(**flags, workdir=tmp_path, has_own_cache=has_own_cache)):
        assert settings.get("jax_compilation_cache_dir") == folder


@pytest.mark.extra_seed
def test_two_processes_play_the_episodes_that_one_does(tmp_path):
    game = ["Data.environment = 'tests.episodes.test_tokens:ThreeTurns'", "Data.reward = None"]
    game += ["Data.source = 'python:tests.episodes.test_tokens:ROWS'", "Run.steps = 2"]
    game += ["Sampling.max_episode_tokens = 64", "Allocation.refit_every = 0"]
    with pair(tmp_path / "two", *game) as processes:
        statuses, outputs = ends(processes)
    assert statuses == [0, 0], outputs
    alone = train(quick_config("tiny", *SETTINGS, *game), tmp_path / "one").metrics
    assert outcomes(RunFolder(tmp_path / "two").metrics.rows()) == outcomes(alone)
    assert alone[0]["turns"] == 3
