"""Kills a run with SIGKILL at random moments, and compares its end with an unbroken run's.

python -m experiments.kill_and_resume --kills 20
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import jax
import numpy as np

from adaroll_jax.runs.checkpoints import Checkpoints
from adaroll_jax.runs.folder import RunFolder, is_whole
from adaroll_jax.training.trainer import Trainer

# Everything that a checkpoint can hold, over more than an epoch.
SETTINGS = [
    "Run.steps = 130",
    "Run.checkpoint_every = 2",
    "Run.eval_every = 10",
    "Data.eval_size = 32",
    "Objective.kl = 0.01",
    "Allocation.refit_every = 20",
    "Allocation.history_discount = 0.5",
]
MOST_STEPS = 8  # that a restart logs before the random wait for its kill


def command(folder: Path | str, settings: Sequence[str]) -> list[str]:
    options = [word for setting in settings for word in ("--gin_param", setting)]
    return [sys.executable, "-m", "adaroll_jax", "train", "tiny", f"--workdir={folder}", *options]


def kill_repeatedly(folder: Path, settings: Sequence[str], kills: int, seed: int = 0) -> int:
    """Every other kill waits for a save to be under way. Gives how many left one half written."""
    rng, run, half_written = random.Random(seed), RunFolder(folder), 0

    def saving() -> bool:
        return not all(map(is_whole, run.checkpoints.glob("*")))

    for kill in range(kills):
        known, wanted = run.metrics.rows(), rng.randint(1, MOST_STEPS)
        with subprocess.Popen(command(folder, settings)) as process:
            # A restart first drops lines. A new one differs from any old one, if only in its times.
            while process.poll() is None:
                if sum(row not in known for row in run.metrics.rows()) >= wanted:
                    break
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.2))
            while process.poll() is None and kill % 2 == 0 and not saving():
                time.sleep(0.001)
            process.kill()
        if process.returncode != -9:
            raise RuntimeError(f"the run ended with status {process.returncode} before kill {kill}")
        half_written += saving()
    return half_written


def differences(first: Path, second: Path) -> list[str]:
    """Between two runs' logs, apart from times, and between their last checkpoints."""

    def logged(run: RunFolder) -> list[list[dict[str, Any]]]:
        return [
            [{name: x for name, x in row.items() if "seconds" not in name} for row in log.rows()]
            for log in run.logs
        ]

    def saved(run: RunFolder) -> list[tuple[Any, Any]]:
        with Checkpoints(run.checkpoints, keep=None) as checkpoints:
            return jax.tree.leaves_with_path(checkpoints.restore(shapes))

    runs = RunFolder(first), RunFolder(second)
    shapes = Trainer(runs[0].config()).state_shapes()
    logs = zip(runs[0].logs, *map(logged, runs), strict=True)
    return [log.path.name for log, x, y in logs if x != y] + [
        jax.tree_util.keystr(name)
        for (name, x), (_, y) in zip(*map(saved, runs), strict=True)
        if not np.array_equal(x, y)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Kills and resumes a run of tiny.")
    parser.add_argument("--kills", type=int, default=20)
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as scratch:
        broken, unbroken = Path(scratch, "broken"), Path(scratch, "unbroken")
        half_written = kill_repeatedly(broken, SETTINGS, kills)
        for folder in (broken, unbroken):
            subprocess.run(command(folder, SETTINGS), check=True)
        found = differences(broken, unbroken)
    print(f"{kills} kills, of which {half_written} left a checkpoint half written.")
    print(f"Differences from an unbroken run: {', '.join(found) or 'none'}")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
