"""Runs configs × seeds, each in a folder of its own."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from adaroll_jax import hosts
from adaroll_jax.checks import InputError
from adaroll_jax.config.config import Config
from adaroll_jax.paths import write_text
from adaroll_jax.progress import Progress
from adaroll_jax.study.history import ORDER_FILE, SEED_FOLDER, History
from adaroll_jax.training.loop import train

logger = logging.getLogger(__name__)


def run_arms(
    configs: dict[str, Config], seeds: Sequence[int], workdir: Path
) -> dict[str, list[History]]:
    """A seed at a time, so that an interrupted comparison is still paired. It resumes."""
    for name, config in configs.items():
        if not config.run.eval_every:
            raise InputError(f"{name} never evaluates, so cannot be compared: set Run.eval_every")
        config.objective.check_functions()
        config.allocation.allocator_class()
        dataclasses.replace(config.run, seed=max(seeds))  # refused now, if at all
    held_out = {(x.data.source, x.data.eval_source, x.data.eval_size) for x in configs.values()}
    if len(held_out) > 1:
        logger.warning("The configs differ in their data, so may be evaluated on other questions.")

    arms: dict[str, list[History]] = {name: [] for name in configs}
    for seed in seeds:
        for name, config in configs.items():
            Progress().say(f"{name}, seed {seed}")
            folder = workdir / name / SEED_FOLDER.format(seed)
            train(
                dataclasses.replace(config, run=dataclasses.replace(config.run, seed=seed)), folder
            )
            history = History.read(folder)
            if not history.ends_as(config.run):
                raise InputError(
                    f"{folder} has run for {len(history.metrics)} steps with other Run settings, "
                    "and cannot stand for this config: choose another folder"
                )
            hosts.on_leader(partial(write_text, workdir / ORDER_FILE, "\n".join([*configs, ""])))
            arms[name].append(history)
    return arms
