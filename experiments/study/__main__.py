"""Compares the allocators that divide a fixed batch. The same command resumes it.

python -m experiments.study tiny --workdir runs/study
python -m experiments.study smollm2 --workdir runs/study
python -m experiments.study llama --workdir runs/study
"""

import argparse
import json
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.paths import any_path, write_text
from adaroll_jax.cli import cluster

HERE = Path(__file__).parent
LLAMA_PRESETS = ("llama3.2-3b-math-adaroll", "llama3.2-3b-gsm8k-adaroll")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.study", description="Compares allocators."
    )
    add = parser.add_argument
    add("part", choices=["tiny", "smollm2", "llama"])
    add("--workdir", required=True, help="for llama, it may be gs://BUCKET/FOLDER")
    add("--seeds", type=int, help="for smollm2 (default: 1) and llama (default: 3)")
    add(
        "--gin_param", action="append", default=[], help="for smollm2 and llama: changes the preset"
    )
    cluster.add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.part == "tiny" and (arguments.seeds or arguments.gin_param):
        parser.error("tiny takes its seeds and settings from plan.py")
    if arguments.part != "llama":
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

    try:
        if arguments.part == "tiny":
            _tiny(any_path(arguments.workdir) / "tiny")
        else:
            with cluster.joined(arguments):
                _pretrained(arguments, any_path(arguments.workdir))
    except InputError as error:
        parser.exit(2, f"{error}\n")


def _tiny(workdir: Path) -> None:
    from experiments.study import plan, summary
    from experiments.study.running import run_jobs

    run_jobs(plan.tuning_jobs(), workdir)
    run_jobs(plan.testing_jobs(plan.tuning_results(workdir)), workdir)
    found = summary.write_summary(workdir, HERE / "tiny.json", workdir / "curves.png")
    _print(summary.tables(found))


def _pretrained(arguments: argparse.Namespace, workdir: Path) -> None:
    from adaroll_jax.base import hosts
    from adaroll_jax.study.compare import run_arms
    from adaroll_jax.study.statistics import summarise, table
    from experiments.study.configs import arm_config
    from experiments.study.plan import MAIN

    llama = arguments.part == "llama"
    for preset in LLAMA_PRESETS if llama else ["smollm2-arithmetic"]:
        arms = MAIN if llama else ["uniform", "mixed"]
        configs = {arm: arm_config(preset, arm, *arguments.gin_param) for arm in arms}
        seeds = range(arguments.seeds or (3 if llama else 1))
        runs = run_arms(configs, seeds, workdir / preset)
        summary = summarise(runs)
        summary["evaluations"] = {arm: [run.evaluations for run in runs[arm]] for arm in arms}
        text = json.dumps(summary, indent=1) + "\n"
        hosts.on_leader(partial(write_text, workdir / f"{preset}.json", text))
        _print([table(summary)])


def _print(tables: Iterable[list[list[str]]]) -> None:
    for heading, *rows in tables:
        for row in (heading, ["---"] * len(heading), *rows):
            print(f"| {' | '.join(row)} |")
        print()


if __name__ == "__main__":
    main()
