"""Trains `tiny` on several seeds and prints the table of docs/measurements.md.

    python experiments/tiny_learning.py --workdir runs/tiny-learning

Running it again resumes.
"""

import argparse
import os
import statistics
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

from adaroll_jax.cli.gin_loader import load_config
from adaroll_jax.training.loop import Result, train


def spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"


def table_row(strategy: str, results: list[Result]) -> str:
    before, after = ([r.evaluations[at]["pass@1"] for r in results] for at in (0, -1))
    gains = [new - old for old, new in zip(before, after, strict=True)]
    mixed = [statistics.mean(step["mixed_groups"] for step in r.metrics) for r in results]
    each_gain = ", ".join(f"{gain:.3f}" for gain in gains)
    return f"| `{strategy}` | {spread(before)} | {spread(after)} | {each_gain} | {spread(mixed)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains tiny on several seeds.")
    parser.add_argument("--workdir", type=Path, required=True)
    # The preset's own seed, and four that its settings were not tuned on (0 to 6 were).
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 7, 8, 9, 10])
    arguments = parser.parse_args()
    if len(arguments.seeds) < 2:
        parser.error("--seeds needs two or more, to give a spread")

    print("| Strategy | pass@1 before | pass@1 after | Gain, by seed | Groups with a gradient |")
    print("| --- | --- | --- | --- | --- |")
    for strategy in ("adaroll", "uniform"):
        results = []
        for seed in arguments.seeds:
            settings = [f"Run.seed = {seed}", f"Allocation.strategy = {strategy!r}"]
            folder = arguments.workdir / f"{strategy}-{seed}"
            results.append(train(load_config("tiny", settings), folder))
        print(table_row(strategy, results), flush=True)


if __name__ == "__main__":
    main()
