"""Runs the comparisons that are named, and stores their figures. The same command resumes.

python -m experiments.learning tiny rambling --workdir runs/learning
python -m experiments.learning llama-math --accelerator --workdir gs://BUCKET/learning
python -m experiments.learning   # only prints what results/ holds
"""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from adaroll_jax.cli import cluster

RESULTS = Path(__file__).parent / "results"


def store(name: str, comparisons: Sequence[Mapping[str, Any]]) -> None:
    rounded = json.loads(json.dumps(comparisons), parse_float=lambda x: float(f"{float(x):.5g}"))
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(rounded) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.learning")
    parser.add_argument("studies", nargs="*", help="names from studies.py or paper.py")
    parser.add_argument("--workdir", default="runs/learning")
    parser.add_argument("--accelerator", action="store_true", help="use GPUs or TPUs")
    cluster.add_arguments(parser)
    arguments = parser.parse_args()
    if not arguments.accelerator:
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

    from adaroll_jax import Comparison
    from experiments.learning import paper, studies

    known = studies.STUDIES | paper.STUDIES
    if unknown := set(arguments.studies) - known.keys():
        parser.error(f"there is no study {min(unknown)!r}: choose from {', '.join(known)}")
    with cluster.joined(arguments):
        for name in arguments.studies:
            store(name, known[name].run(f"{arguments.workdir.rstrip('/')}/{name}"))
    for name in arguments.studies or sorted(x.stem for x in RESULTS.glob("*.json")):
        for figures in json.loads((RESULTS / f"{name}.json").read_text()):
            print(f"# {name}, against {figures['baseline']}\n\n{Comparison(figures)}\n")


if __name__ == "__main__":
    main()
