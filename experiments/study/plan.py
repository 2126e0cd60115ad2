"""Which runs the study is made of."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adaroll_jax.study.history import SEED_FOLDER, History
from adaroll_solver.bamdp.utilities import PAPER_NAMES

RIVALS = ["reinforce_ada", "knapsack", "dynamic_sampling"]
MAIN = ["uniform", "uniform-2x", "mixed", *PAPER_NAMES.values(), *RIVALS]
REMEDIES = [
    "mixed+by_rollout",
    "mixed+following",
    "solved+maxrl",
    "sum_advantage+centered",
    "least_noise+centered",
]
WIDE = ["uniform+wide", "mixed+wide"]
VARIANTS = ["dapo", "dr_grpo", "gspo", "tic_grpo", "mc_grpo", "krpo", "ms_grpo"]
LONG = ["uniform", "mixed", "mixed+following", "knapsack"]  # history needs a second epoch
# The arms with the best pass@8 were tuned to a lower rate, so they meet uniform again at theirs.
COVERAGE = ["uniform", "solved", "uniform+maxrl", "solved+maxrl"]

RATES = (2.5e-4, 5e-4, 1e-3, 2e-3)
TUNING_SEEDS = (100, 101)
SEEDS = range(20, 30)  # none has played a part in any choice


class Job(NamedTuple):
    stage: str
    arm: str
    seed: int
    rate: float
    steps: int = 200

    def folder(self, workdir: Path) -> Path:
        name = f"{self.arm}@{self.rate:g}" if self.stage == "tune" else self.arm
        return workdir / self.stage / name / SEED_FOLDER.format(self.seed)


def tuning_jobs() -> Iterator[Job]:
    for arm in MAIN + REMEDIES + WIDE:
        yield from (Job("tune", arm, seed, rate) for rate in RATES for seed in TUNING_SEEDS)


def tuning_results(workdir: Path) -> dict[str, dict[float, float]]:
    """Each arm's mean last pass@1 at each learning rate."""
    found: dict[str, dict[float, list[float]]] = {}
    for job in tuning_jobs():
        last = History.read(job.folder(workdir)).evaluations[-1]["pass@1"]
        found.setdefault(job.arm, {}).setdefault(job.rate, []).append(last)
    return {arm: {rate: float(np.mean(x)) for rate, x in row.items()} for arm, row in found.items()}


def testing_jobs(tuned: dict[str, dict[float, float]]) -> Iterator[Job]:
    rate = {arm: max(row, key=row.__getitem__) for arm, row in tuned.items()}
    for arm in MAIN + REMEDIES + WIDE:
        seeds = SEEDS if arm in ["uniform", "mixed", *WIDE] else SEEDS[:5]
        yield from (Job("main", arm, seed, rate[arm]) for seed in seeds)
    for variant in VARIANTS:  # both at uniform's rate, which they were not tuned for
        for arm in (f"uniform+{variant}", f"mixed+{variant}"):
            yield from (Job("variants", arm, seed, rate["uniform"], 100) for seed in SEEDS[5:8])
    for arm in COVERAGE:
        yield from (Job("coverage", arm, seed, rate["solved"]) for seed in range(30, 36))
    for arm in LONG:
        yield from (Job("long", arm, seed, rate[arm], 400) for seed in SEEDS[:5])
