"""Runs a study's jobs in a process for each core."""

import multiprocessing
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from adaroll_jax import Reuse, train
from experiments.study.configs import arm_config
from experiments.study.plan import Job


def _take_a_core(cores: Any) -> None:
    """A model this small runs faster on one core than shared between two."""
    if (core := cores.get()) is not None:
        os.sched_setaffinity(0, {core})


def _run_seed(workdir: Path, jobs: list[Job]) -> None:
    reuse = Reuse()
    for job in jobs:
        folder, shorter = job.folder(workdir), job._replace(stage="main").folder(workdir)
        if job.stage == "long" and not folder.exists():  # it goes on from the main run
            draft = folder.with_name(f".{folder.name}")
            shutil.copytree(shorter, draft, dirs_exist_ok=True)
            draft.rename(folder)
        changes = {
            "Run.seed": job.seed,
            "Run.steps": job.steps,
            "Optimizer.learning_rate": job.rate,
        }
        train(
            arm_config("tiny", job.arm, *(f"{k} = {v}" for k, v in changes.items())),
            folder,
            reuse=reuse,
        )


def run_jobs(jobs: Iterable[Job], workdir: Path) -> None:
    """A seed's jobs stay in one process, where they share its warm start."""
    by_seed: dict[int, list[Job]] = {}
    for job in jobs:
        by_seed.setdefault(job.seed, []).append(job)
    cores = list(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [None]
    context = multiprocessing.get_context("spawn")
    free = context.Queue()
    for core in cores:
        free.put(core)
    with ProcessPoolExecutor(len(cores), context, _take_a_core, (free,)) as pool:
        list(pool.map(partial(_run_seed, workdir), by_seed.values()))
