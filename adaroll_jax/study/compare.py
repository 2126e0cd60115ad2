"""Trains configs × seeds, and compares them."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from adaroll_jax.base import hosts
from adaroll_jax.base.errors import InputError, check_name
from adaroll_jax.base.paths import any_path, write_text
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.config.config import Config
from adaroll_jax.config.gin_loader import load_config
from adaroll_jax.study.arm import Arm
from adaroll_jax.study.findings import findings_of_arm
from adaroll_jax.study.run_log import ORDER_FILE, ArmLogs
from adaroll_jax.study.statistics import MOST_SEEDS, summarise
from adaroll_jax.study.tuning import tune
from adaroll_jax.study.wording import as_text

GivenArm = Config | str | tuple[Config | str, Mapping[str, Any]]


class Comparison(dict[str, Any]):
    """The figures that `adaroll compare --json` prints, as a dict that shows as tables."""

    def __repr__(self) -> str:
        return as_text(self)


def compare(
    configs: Mapping[str, GivenArm] | Sequence[str | os.PathLike[str]],
    workdir: str | os.PathLike[str],
    *,
    seeds: int | Iterable[int] = 3,
    baseline: str | None = None,
    target: float | None = None,
    learning_rates: Iterable[float] | None = None,
    tuning_seeds: int = 2,
    **objects: Any,
) -> Comparison:
    """Trains several configs on the same seeds, and compares them with one of them. It resumes.

    Args:
        configs: presets or gin files, or a dict of configs by name. For arguments of `train`
            that only one arm takes, give it as a pair, such as `(config, {"allocator": mine})`.
        workdir: each run goes to `workdir/NAME/seed-K`.
        seeds: how many seeds from 0, or the seeds themselves.
        baseline: the name of the arm that the others are compared with, by default the first.
            To contrast any two arms, call it again with another. Finished runs are not repeated.
        target: the pass@1 whose cost is reported. By default it is the baseline's last.
        learning_rates: each arm is first trained at all of these, and is then compared at its
            best. Its runs go to `workdir/NAME@RATE/seed-K`.
        tuning_seeds: how many seeds each rate is tried on. They are never those of `seeds`.
        **objects: arguments of `train` that every arm takes, such as `data` and `rewards`.
    """
    given = range(seeds) if isinstance(seeds, int) else seeds
    listed = list(itertools.islice(given, MOST_SEEDS + 1))
    if not 1 <= len(listed) <= MOST_SEEDS:
        raise InputError(f"seeds must be from 1 to {MOST_SEEDS} seeds, not {seeds!r:.80}")
    if target is not None and not 0 <= target <= 1:
        raise InputError(f"target must be from 0 to 1, not {target}")
    named = configs if isinstance(configs, Mapping) else by_file_name(configs)
    if baseline is not None:
        check_name("baseline", baseline, named)
        named = {baseline: named[baseline], **named}
    folder, shared = any_path(workdir), {"reuse": Reuse()} | objects
    arms = {name: _arm(name, x, shared).as_begun(folder) for name, x in named.items()}
    if not arms:
        raise InputError("there is no config to compare")
    for arm in arms.values():
        arm.check(listed)

    tuned = {}
    if learning_rates is not None:
        tuned["tuning"] = tune(list(arms.values()), learning_rates, tuning_seeds, listed, folder)
        chosen = tuned["tuning"]["arms"]
        arms = {name: arm.at_rate(chosen[name]["learning_rate"]) for name, arm in arms.items()}

    runs: ArmLogs = {name: [] for name in arms}
    order = "".join(f"{arm.name}\n" for arm in arms.values())
    # A seed at a time, so that an interrupted comparison is still paired.
    for seed, name in itertools.product(dict.fromkeys(listed), arms):
        runs[name].append(arms[name].run(seed, folder))
        hosts.on_leader(lambda: write_text(folder / ORDER_FILE, order))
    summary = summarise(runs, target)
    for name, arm in summary["arms"].items():
        arm["findings"] = findings_of_arm(runs[name])
    return Comparison(summary | tuned)


def by_file_name(sources: Sequence[str | os.PathLike[str]]) -> dict[str, str]:
    named: dict[str, str] = {}
    for source in [sources] if isinstance(sources, str) else sources:
        if not isinstance(source, str | os.PathLike):
            raise InputError('give each Config a name, as in {"baseline": config, "new": other}')
        if (name := Path(source).name.removesuffix(".gin")) in named or not name.strip("."):
            raise InputError(f"each config needs a file name of its own, and {source!r} has none")
        named[name] = os.fspath(source)
    return named


def _arm(name: str, given: GivenArm, shared: dict[str, Any]) -> Arm:
    config, own = given if isinstance(given, tuple) else (given, {})
    loaded = config if isinstance(config, Config) else load_config(config)
    return Arm(name, loaded, {**shared, **own})
