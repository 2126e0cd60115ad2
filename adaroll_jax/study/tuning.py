"""Chooses each arm's learning rate, from the same rates and seeds for every arm."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from adaroll_jax.base import hosts
from adaroll_jax.base.errors import InputError
from adaroll_jax.base.references import import_named
from adaroll_jax.runs.records import write_record
from adaroll_jax.study.arm import TUNING_FOLDER, Arm
from adaroll_jax.study.run_log import TUNING_FILE
from adaroll_jax.study.statistics import MOST_SEEDS
from adaroll_jax.training.health import CannotLearn

logger = logging.getLogger(__name__)

# Fixed, and far from any that are reported, so that adding seeds never changes the choice.
FIRST_TUNING_SEED = 1_000_000


def tune(
    arms: Sequence[Arm], rates: Iterable[float], count: int, reported: Sequence[int], workdir: Path
) -> dict[str, Any]:
    """Tries each rate on `count` seeds other than those `reported`, and stores what it found.

    The highest mean last pass@1 wins. Ties go to the higher mean reward, then to the lower rate.
    If any run has no pass@1, the reward alone decides.
    """
    rates, seeds = _checked_rates(rates), _other_seeds(count, reported)
    for arm in arms:
        _check_optimizer(arm)

    lasts = {arm.name: {rate: list[list[float]]() for rate in rates} for arm in arms}
    judged_by_reward = False
    for seed, arm in itertools.product(seeds, arms):  # a seed's runs share their warm start
        at_the_end = {"Run.eval_every": max(arm.config.run.steps, 1)}
        for rate in list(lasts[arm.name]):
            try:
                log = arm.at_rate(rate).run(seed, workdir / TUNING_FOLDER, at_the_end)
                last = log.evaluations[-1]
                lasts[arm.name][rate].append([last.get(x) or 0 for x in ("pass@1", "reward")])
                judged_by_reward |= not log.has_pass_rates
            except CannotLearn as error:
                logger.warning("%s is not given the learning rate %g. %s", arm.name, rate, error)
                del lasts[arm.name][rate]

    chosen = {}
    for name, found in lasts.items():
        if not (means := {rate: np.mean(x, axis=0).tolist() for rate, x in found.items()}):
            raise InputError(f"{name} cannot learn at any of the learning rates: see the warnings")
        ranks = {rate: x[1:] if judged_by_reward else x for rate, x in means.items()}
        chosen[name] = {
            "pass@1": [means[x][0] if x in means else None for x in rates],
            "reward": [means[x][1] if x in means else None for x in rates],
            "learning_rate": max(means, key=ranks.__getitem__),
        }
    tuning = {"learning_rates": rates, "seeds": list(seeds), "arms": chosen}
    tuning |= {"judged_by": "reward"} if judged_by_reward else {}
    hosts.on_leader(lambda: write_record(workdir / TUNING_FILE, tuning))
    return tuning


def _checked_rates(rates: Iterable[float]) -> list[float]:
    """In rising order, without repeats."""
    listed = list(rates) if isinstance(rates, Iterable) else [rates]
    if bad := [x for x in listed if not isinstance(x, Real) or not 0 < float(x) < math.inf]:
        raise InputError(f"a learning rate to tune over must be a number above 0, not {bad[0]!r}")
    if len(set(listed)) < 2:
        raise InputError(
            "tuning needs two learning rates or more. For one, set Optimizer.learning_rate."
        )
    return sorted(set(map(float, listed)))


def _other_seeds(count: int, reported: Sequence[int]) -> range:
    if not isinstance(count, int) or not 1 <= count <= MOST_SEEDS:
        raise InputError(f"tuning_seeds is how many, from 1 to {MOST_SEEDS}, not {count!r}")
    seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + count)
    if shared := [seed for seed in reported if seed in seeds]:
        raise InputError(f"seed {shared[0]} is kept for tuning: compare on other seeds")
    return seeds


def _check_optimizer(arm: Arm) -> None:
    optimizer, named = arm.objects.get("optimizer"), arm.config.optimizer.name
    if optimizer is None and named != "adamw":
        optimizer = import_named("Optimizer.name", named)
    if optimizer is not None and not callable(optimizer):
        raise InputError(
            f"{arm.name}'s optimiser already holds its learning rate, so that cannot be tuned. "
            "Give a function of the rate, such as optax.lion."
        )
