"""Runs configs × seeds, each in a folder of its own."""

import logging
import os
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from adaroll_jax.base import hosts
from adaroll_jax.base.errors import InputError
from adaroll_jax.base.paths import any_path, write_text
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.references import import_named
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.base.tables import aligned
from adaroll_jax.config.components import check_objective
from adaroll_jax.config.config import Config
from adaroll_jax.config.gin_loader import load_config
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.records import write_record
from adaroll_jax.study import tuning, wording
from adaroll_jax.study.findings import findings_of_arm
from adaroll_jax.study.history import ORDER_FILE, SEED_FOLDER, History
from adaroll_jax.study.intervals import MOST_SEEDS
from adaroll_jax.study.statistics import summarise
from adaroll_jax.training.start import train

logger = logging.getLogger(__name__)

LINE_WIDTH = 100

Arm = Config | str | tuple[Config | str, Mapping[str, Any]]


class Comparison(dict[str, Any]):
    """The figures that `adaroll compare --json` prints, as a dict that shows as tables."""

    def __repr__(self) -> str:
        tables = wording.tables(self)
        notes = [f"Brackets are 95% intervals over seeds. Differences are from {self['baseline']}."]
        if "tuning" in self:
            tables.append(wording.tuning_table(self["tuning"]))
            notes.append(" ".join(wording.tuning_notes(self["tuning"])))
        for name, arm in self["arms"].items():
            found = [
                f"{x['title']} ({len(x['seeds'])} of {len(arm['seeds'])} seeds)."
                for x in arm.get("findings", [])
            ]
            if found:
                notes.append(f"In {name}: {' '.join(found)} `adaroll report` says more.")
        paragraphs = [textwrap.fill(x, LINE_WIDTH) for x in notes + wording.verdicts(self)]
        return "\n\n".join([*("\n".join(aligned(rows)) for rows in tables), *paragraphs])


def compare(
    configs: Mapping[str, Arm] | Sequence[str | os.PathLike[str]],
    workdir: str | os.PathLike[str],
    *,
    seeds: int | Iterable[int] = 3,
    target: float | None = None,
    learning_rates: Iterable[float] | None = None,
    tuning_seeds: int = 2,
    **objects: Any,
) -> Comparison:
    """Trains several configs on the same seeds, and compares them with the first. It resumes.

    Args:
        configs: presets or gin files, or a dict of configs by name. For arguments of `train`
            that only one arm takes, give it as a pair, such as `(config, {"allocator": mine})`.
        workdir: each run goes to `workdir/NAME/seed-K`.
        seeds: how many seeds from 0, or the seeds themselves.
        target: the pass@1 whose cost is reported. By default it is the first arm's last.
        learning_rates: each arm is first trained at all of these, and is then compared at its
            best. Its runs go to `workdir/NAME@RATE/seed-K`.
        tuning_seeds: how many seeds each rate is tried on. They are never those of `seeds`.
        **objects: arguments of `train` that every arm takes, such as `data` and `rewards`.
    """
    listed = range(seeds) if isinstance(seeds, int) else list(dict.fromkeys(seeds))
    if not 1 <= len(listed) <= MOST_SEEDS:
        raise InputError(f"seeds must be from 1 to {MOST_SEEDS} seeds, not {len(listed)}")
    if target is not None and not 0 <= target <= 1:
        raise InputError(f"target must be from 0 to 1, not {target}")
    arms, own = {}, {}
    for name, arm in (configs if isinstance(configs, Mapping) else by_file_name(configs)).items():
        config, more = arm if isinstance(arm, tuple) else (arm, {})
        arms[name] = config if isinstance(config, Config) else load_config(config)
        own[name] = objects | dict(more)
    folder, reuse, tuned = any_path(workdir), Reuse(), {}
    arms = {name: _as_begun(config, name, folder) for name, config in arms.items()}
    own = {name: {"reuse": reuse} | arguments for name, arguments in own.items()}
    if learning_rates is None:
        runs = run_arms(arms, listed, folder, own)
    else:
        rates = tuning.checked_rates(learning_rates)
        _check(arms, listed)
        tuned["tuning"] = _tune(arms, rates, _other_seeds(tuning_seeds, listed), folder, own)
        runs = _run_as_tuned(arms, tuned["tuning"], listed, folder, own)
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


def run_arms(
    configs: dict[str, Config],
    seeds: Sequence[int],
    workdir: Path,
    objects: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, list[History]]:
    """A seed at a time, so that an interrupted comparison is still paired. It resumes."""
    _check(configs, seeds)
    arms: dict[str, list[History]] = {name: [] for name in configs}
    reuse = Reuse()
    for seed in seeds:
        for name, config in configs.items():
            own = {"reuse": reuse, **(objects or {}).get(name, {})}
            arms[name].append(_run_one(config, seed, workdir / name, own))
            hosts.on_leader(partial(write_text, workdir / ORDER_FILE, "\n".join([*configs, ""])))
    return arms


def _as_begun(config: Config, name: str, workdir: Path) -> Config:
    """Under the defaults of the arm's stored runs, so that a new seed or rate is like them."""
    for parent in (workdir, workdir / tuning.TUNING_FOLDER):
        for run in parent.glob(f"*/{SEED_FOLDER.format('*')}"):
            if name in (run.parent.name, run.parent.name.rpartition("@")[0]):
                config = RunFolder(run).with_own_defaults(config)
    return config


def _run_one(config: Config, seed: int, arm: Path, objects: Mapping[str, Any]) -> History:
    Progress().say(f"{arm.name}, seed {seed}")
    folder = arm / SEED_FOLDER.format(seed)
    train(config.replace({"Run.seed": seed}), folder, **objects)
    history = History.read(folder)
    if not history.ends_as(config.run):
        raise InputError(
            f"{folder} has run for {len(history.metrics)} steps, with other Run settings "
            "or until a callback stopped it, and so cannot stand for this config"
        )
    return history


def _other_seeds(count: int, reported: Sequence[int]) -> range:
    if not isinstance(count, int) or not 1 <= count <= MOST_SEEDS:
        raise InputError(f"tuning_seeds is how many, from 1 to {MOST_SEEDS}, not {count!r}")
    seeds = range(tuning.FIRST_TUNING_SEED, tuning.FIRST_TUNING_SEED + count)
    if shared := [seed for seed in reported if seed in seeds]:
        raise InputError(f"seed {shared[0]} is kept for tuning: compare on other seeds")
    return seeds


def _tune(
    configs: dict[str, Config],
    rates: list[float],
    seeds: Sequence[int],
    workdir: Path,
    objects: Mapping[str, Mapping[str, Any]],
) -> dict[str, Any]:
    for name, config in configs.items():
        optimizer = objects[name].get("optimizer")
        if optimizer is None and config.optimizer.name != "adamw":
            optimizer = import_named("Optimizer.name", config.optimizer.name)
        if optimizer is not None and not callable(optimizer):
            raise InputError(
                f"{name}'s optimiser already holds its learning rate, so that cannot be tuned. "
                "Give a function of the rate, such as optax.lion."
            )

    def run(name: str, rate: float, seed: int) -> History:
        folder = workdir / tuning.TUNING_FOLDER / tuning.name_at(name, rate)
        config = _at_rate(configs[name], rate)
        # Only the last evaluation chooses the rate.
        config = config.replace({"Run.eval_every": max(config.run.steps, 1)})
        return _run_one(config, seed, folder, objects[name])

    tuned = tuning.tune(configs, rates, seeds, run)
    hosts.on_leader(partial(write_record, workdir / tuning.TUNING_FILE, tuned))
    return tuned


def _run_as_tuned(
    configs: dict[str, Config],
    tuned: dict[str, Any],
    seeds: Sequence[int],
    workdir: Path,
    objects: Mapping[str, Mapping[str, Any]],
) -> dict[str, list[History]]:
    chosen, own = {}, {}
    for name, config in configs.items():
        folder = tuning.name_at(name, rate := tuned["arms"][name]["learning_rate"])
        chosen[folder], own[folder] = _at_rate(config, rate), objects[name]
    return dict(zip(configs, run_arms(chosen, seeds, workdir, own).values(), strict=True))


def _at_rate(config: Config, rate: float) -> Config:
    return config.replace({"Optimizer.learning_rate": rate})


def _check(configs: dict[str, Config], seeds: Sequence[int]) -> None:
    """What would otherwise fail only after the earlier arms had run."""
    if not configs:
        raise InputError("there is no config to compare")
    for name, config in configs.items():
        if not isinstance(name, str) or not name.strip(".") or {"/", "\n"} & set(name):
            raise InputError(f"an arm's name is its folder's name, and {name!r} cannot be one")
        if not config.run.eval_every:
            raise InputError(f"{name} never evaluates, so cannot be compared: set Run.eval_every")
        check_objective(config.objective)
        config.allocation.allocator_class()
        for seed in (min(seeds), max(seeds)):
            config.replace({"Run.seed": seed})
    held_out = {
        repr((x.data.source, x.data.eval_source, x.data.eval_size)) for x in configs.values()
    }
    if len(held_out) > 1:
        logger.warning("The configs differ in their data, so may be evaluated on other questions.")
