"""The game of examples/hints.py, as an environment and through the chat API, on Linux.

python -m experiments.speed.agents

Each step has 256 rollouts at once. The two runs of a seed come one after the other.
"""

import argparse
import mmap
import os
import statistics
import tempfile
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

from adaroll_jax import Reuse, load_config, train
from experiments.tables import print_table

CONFIGS = {"environment": "examples/hints.gin", "agent": "examples/hints_agent.gin"}


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def open_sockets() -> int:
    return sum(x.is_socket() for x in Path("/proc/self/fd").iterdir())


def figures(name: str, seed: int, steps: int, reuse: Reuse) -> list[str]:
    config = load_config(CONFIGS[name]).replace({"Run.seed": seed, "Run.steps": steps})
    memory, sockets = list[float](), open_sockets()
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [lambda _: memory.append(resident_megabytes())]
        result = train(config, folder, callbacks=callbacks, reuse=reuse)
    seconds = statistics.median(row["seconds"] for row in result.metrics)
    return [
        name,
        str(seed),
        f"{result.evaluations[-1]['pass@1']:.3f}",
        f"{seconds:.3f}",
        ", ".join(f"{memory[steps * n // 3 - 1]:.0f}" for n in (1, 2, 3)),
        str(open_sockets() - sockets),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.speed.agents")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=300)
    given, reuse = parser.parse_args(), Reuse()
    rows = [figures(x, seed, given.steps, reuse) for seed in range(given.seeds) for x in CONFIGS]
    heading = ["Played by", "Seed", "pass@1", "s a step", "MB after each third", "Sockets left"]
    print_table(heading, rows)


if __name__ == "__main__":
    main()
