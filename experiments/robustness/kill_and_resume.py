"""Kills a run with SIGKILL at random moments, and compares its end with an unbroken run's.

python -m experiments.robustness.kill_and_resume --kills 20
python -m experiments.robustness.kill_and_resume --config my.gin --kills 1 --processes 2
"""

import argparse
import contextlib
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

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
    "Allocation.strategy = 'adaroll'",
    "Allocation.refit_every = 20",
    "Allocation.history_discount = 0.5",
]
MOST_STEPS = 8  # that a restart logs before the random wait for its kill


def command(folder: Path | str, settings: Sequence[str], config: str = "tiny") -> list[str]:
    options = [word for setting in settings for word in ("--gin_param", setting)]
    return [sys.executable, "-m", "adaroll_jax", "train", config, f"--workdir={folder}", *options]


@contextlib.contextmanager
def started(*commands: list[str], **options: Any) -> Iterator[list[subprocess.Popen[Any]]]:
    """The processes of one run, on loopback. Any that are left at the end get SIGKILL."""
    count = len(commands)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", f"--num-processes={count}"]
    with contextlib.ExitStack() as stack:
        processes = []
        for index, words in enumerate(commands):
            flags = [*cluster, f"--process-id={index}"] if count > 1 else []
            processes.append(stack.enter_context(subprocess.Popen(words + flags, **options)))
            stack.callback(processes[-1].kill)
        yield processes


def kill_repeatedly(
    folder: Path,
    settings: Sequence[str],
    kills: int,
    seed: int = 0,
    *,
    config: str = "tiny",
    processes: int = 1,
    most_steps: int = MOST_STEPS,
) -> int:
    """Every other kill waits for a save to be under way. Gives how many left one half written."""
    rng, run, half_written = random.Random(seed), RunFolder(folder), 0

    def saving() -> bool:
        return not all(map(is_whole, run.checkpoints.glob("*")))

    for kill in range(kills):
        known, wanted = run.metrics.rows(), rng.randint(1, most_steps)
        with started(*[command(folder, settings, config)] * processes) as (process, *_):
            # A restart first drops lines. A new one differs from any old one, if only in its times.
            while process.poll() is None:
                if sum(row not in known for row in run.metrics.rows()) >= wanted:
                    break
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.2))
            while process.poll() is None and kill % 2 == 0 and not saving():
                time.sleep(0.001)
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
    parser = argparse.ArgumentParser(description="Kills and resumes a run.")
    add = parser.add_argument
    add("--kills", type=int, default=20)
    add("--config", help="a .gin file or a preset (default: tiny, with all that can be saved)")
    add("--processes", type=int, default=1)
    add("--most-steps", type=int, default=MOST_STEPS, help="between two kills")
    arguments = parser.parse_args()
    kills, count = arguments.kills, arguments.processes
    config, settings = (arguments.config, []) if arguments.config else ("tiny", SETTINGS)
    with tempfile.TemporaryDirectory() as scratch:
        broken, unbroken = Path(scratch, "broken"), Path(scratch, "unbroken")
        half_written = kill_repeatedly(
            broken, settings, kills, config=config, processes=count, most_steps=arguments.most_steps
        )
        for folder in (broken, unbroken):
            with started(*[command(folder, settings, config)] * count) as processes:
                if any(process.wait() for process in processes):
                    sys.exit("The run failed.")
        found = differences(broken, unbroken)
    print(f"{kills} kills, of which {half_written} left a checkpoint half written.")
    print(f"Differences from an unbroken run: {', '.join(found) or 'none'}")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
