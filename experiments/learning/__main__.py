"""Runs the comparisons that are named, and stores their figures. The same command resumes.

python -m experiments.learning tiny letters --workdir runs/learning
python -m experiments.learning   # only prints what results/ holds
"""

import os

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import argparse
import json
from pathlib import Path

from adaroll_jax import compare
from adaroll_jax.study.compare import Comparison
from adaroll_jax.study.history import find_arms
from adaroll_jax.study.statistics import summarise
from experiments.learning.studies import STUDIES, Study

RESULTS = Path(__file__).parent / "results"


def run(study: Study, folder: Path) -> list[Comparison]:
    """The comparison, and the same runs against each other arm that `auto` should match."""
    whole = compare(
        {arm: study.config(arm) for arm in study.arms},
        folder,
        seeds=study.seeds,
        learning_rates=None if isinstance(study.rates, dict) else study.rates,
        tuning_seeds=study.tuning_seeds,
    )
    runs = {name.partition("@")[0]: x for name, x in find_arms([str(folder)]).items()}
    rivals = [arm for arm in ("uniform-4", "limit-4", "singles") if arm in study.arms]
    return [whole, *(Comparison(summarise({x: runs[x], "auto": runs["auto"]})) for x in rivals)]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.learning", description="Compares strategies with plain GRPO."
    )
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(STUDIES)}")
    parser.add_argument("--workdir", type=Path, default=Path("runs/learning"))
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - STUDIES.keys():
        parser.error(f"there is no study {min(unknown)!r}")

    for name in arguments.studies:
        text = json.dumps(run(STUDIES[name], arguments.workdir / name))
        rounded = json.loads(text, parse_float=lambda x: float(f"{float(x):.5g}"))
        (RESULTS / f"{name}.json").write_text(json.dumps(rounded) + "\n")
    for name in arguments.studies or STUDIES:
        for figures in json.loads((RESULTS / f"{name}.json").read_text()):
            print(f"# {name}, against {figures['baseline']}\n\n{Comparison(figures)}\n")


if __name__ == "__main__":
    main()
