"""Chooses each arm's learning rate, from the same rates and seeds for every arm."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.paths import any_path
from adaroll_jax.runs.records import read_record
from adaroll_jax.study.history import History
from adaroll_jax.study.wording import tuning_notes, tuning_table
from adaroll_jax.training.health import CannotLearn

logger = logging.getLogger(__name__)

TUNING_FOLDER, TUNING_FILE = "tuning", "tuning.json"
# Fixed, and far from any that are reported, so that adding seeds never changes the choice.
FIRST_TUNING_SEED = 1_000_000


def name_at(name: str, rate: float) -> str:
    """An arm's folder. Since it names the rate, a later choice of another overwrites nothing."""
    return f"{name}@{rate!r}"


def checked_rates(rates: Iterable[float]) -> list[float]:
    """In rising order, without repeats."""
    listed = list(rates) if isinstance(rates, Iterable) else [rates]
    if bad := [x for x in listed if not isinstance(x, Real) or not 0 < float(x) < math.inf]:
        raise InputError(f"a learning rate to tune over must be a number above 0, not {bad[0]!r}")
    if len(set(listed)) < 2:
        raise InputError(
            "tuning needs two learning rates or more. For one, set Optimizer.learning_rate."
        )
    return sorted(set(map(float, listed)))


def tune(
    names: Iterable[str],
    rates: list[float],
    seeds: Sequence[int],
    run: Callable[[str, float, int], History],
) -> dict[str, Any]:
    """`run` trains an arm at a rate and a seed. The highest mean last pass@1 wins.

    Ties go to the higher mean reward, and then to the lower rate.
    """
    lasts: dict[str, dict[float, list[list[float]]]] = {x: {r: [] for r in rates} for x in names}
    for seed, name in itertools.product(seeds, lasts):  # a seed's runs share their warm start
        for rate in list(lasts[name]):
            try:
                last = run(name, rate, seed).evaluations[-1]
                lasts[name][rate].append([last["pass@1"], last.get("reward") or 0])
            except CannotLearn as failure:
                logger.warning("%s is not given the learning rate %g. %s", name, rate, failure)
                del lasts[name][rate]

    arms = {}
    for name, found in lasts.items():
        tried = {x: np.mean(found[x], axis=0).tolist() if x in found else None for x in rates}
        if not (usable := {rate: x for rate, x in tried.items() if x}):
            raise InputError(f"{name} cannot learn at any of the learning rates: see the warnings")
        arms[name] = {
            "pass@1": [x and x[0] for x in tried.values()],
            "reward": [x and x[1] for x in tried.values()],
            "learning_rate": max(usable, key=usable.__getitem__),
        }
    return {"learning_rates": rates, "seeds": list(seeds), "arms": arms}


def find_tunings(folders: Sequence[str]) -> list[dict[str, Any]]:
    """What `tune` gave, for each of these comparisons that was tuned."""
    stored = (read_record(any_path(folder) / TUNING_FILE, _check) for folder in folders)
    return [tuning for tuning in stored if tuning]


def _check(tuning: dict[str, Any]) -> None:
    """Between them, these two read every entry."""
    tuning_table(tuning)
    tuning_notes(tuning)
