"""Two CPU processes, with the environment that `accelerate launch` would give them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from adaroll_solver import Curriculum
from tests.solver.trl import runs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    done = subprocess.run(
        [sys.executable, "-m", "tests.solver.trl.in_two_processes", llama_folder, folder],
        cwd=Path(__file__).parents[3],
        env=os.environ | launch | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("strategy", ["curriculum", "adaroll"])
def test_two_processes_share_each_wave_and_have_the_plain_gradient(llama_folder, folder, strategy):
    reports = [json.loads((folder / f"{strategy}-{rank}.json").read_text()) for rank in (0, 1)]
    alone = Curriculum(len(runs.ROWS), budget=18, seed=42)
    for first, second in zip(*(report["unbroken"] for report in reports), strict=True):
        shares = [3, 3, 3] if strategy == "adaroll" else [9]
        assert list(map(len, first)) == list(map(len, second)) == shares
        rollouts = [runs.Rollout(*x) for a, b in zip(first, second, strict=True) for x in a + b]
        rewards = runs.rewards_of(runs.right, rollouts)
        if strategy == "adaroll":
            advantages = runs.grpo_advantages(rollouts, rewards, group_size=6)
        else:
            batch = alone.step(lambda _, x=rewards: x)
            assert [rollout.number for rollout in rollouts] == batch.questions.tolist()
            advantages = batch.advantages

    expected = runs.plain_gradient(llama_folder, rollouts, advantages)
    for report in reports:
        assert report["resumed"] == report["unbroken"][1:]
        runs.assert_same_gradient(report["gradient"], expected)


def test_two_processes_share_the_default_rules_beliefs(llama_folder, folder):
    reports = [json.loads((folder / f"auto-{rank}.json").read_text()) for rank in (0, 1)]
    first, second = (report["unbroken"] for report in reports)
    assert [list(map(len, step)) for step in first] == [[9], [9]]
    assert len(reports[0]["entropies"]) == 2
    assert reports[0]["entropies"] == reports[1]["entropies"]
    plain = [runs.Rollout(*x) for x in first[0][0] + second[0][0]]
    assert reports[0]["entropies"][0] == pytest.approx(
        runs.free_entropy(llama_folder, plain, 6), 1e-4
    )

    rollouts = [runs.Rollout(*x) for a, b in zip(first[1], second[1], strict=True) for x in a + b]
    expected = runs.plain_gradient(llama_folder, rollouts, reports[0]["advantages"])
    for report in reports:
        assert report["resumed"] == report["unbroken"][1:]
        runs.assert_same_gradient(report["gradient"], expected)
