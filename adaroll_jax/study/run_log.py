"""What a run's folder says of its learning, and the runs that a comparison's folder holds."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.paths import any_path, read_text, resolved
from adaroll_jax.config.config import Config
from adaroll_jax.config.settings import Run
from adaroll_jax.runs.fingerprints import Described
from adaroll_jax.runs.folder import MAY_CHANGE_ON_RESUME, RunFolder
from adaroll_jax.runs.logs import Log, missing_steps
from adaroll_jax.runs.records import read_record

SEED_FOLDER = "seed-{}"
ORDER_FILE = "arms.txt"  # a comparison's names, the baseline first
TUNING_FILE = "tuning.json"
_Figure = int | float | None
_SAMPLE: dict[str, Any] = {"question": str, "answer": str, "response": str}
_LOGGED: dict[str, dict[str, Any]] = {
    "metrics": {
        "group_sizes": list,
        "successes": list,
        "tokens": int,
        "seconds": int | float,
        "mixed_groups": int | float,
    },
    "evaluations": {"pass@1": _Figure, "pass@8": _Figure, "reward": _Figure},
    "samples": _SAMPLE,
    "training_samples": _SAMPLE | {"transcript": list | None},
    "beliefs": {"counts": list, "unseen": int},
}
_UNSOLVED = {"origin": str, "question": str, "answer": str, "attempts": int}
SLOW_STEP = 3  # times the median step


@dataclass(frozen=True)
class RunLog:
    """One run's settings and logs. A run of an earlier release lacks the optional ones."""

    settings: dict[str, Any]
    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    samples: list[dict[str, Any]]
    training_samples: list[dict[str, Any]] = field(default_factory=list)
    beliefs: list[dict[str, Any]] = field(default_factory=list)
    never_solved: dict[str, Any] | None = None
    started_from: dict[str, Any] | None = None
    objects: dict[str, Described] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunFolder(path)
        logs = {name: _checked_rows(getattr(folder, name), x) for name, x in _LOGGED.items()}
        steps, where = [row["step"] for row in logs["metrics"]], folder.metrics.path
        if steps != sorted(set(steps)) or min(steps, default=1) < 1:
            raise InputError(f"{where} must hold each step once, in order, from 1")
        record = folder.record()
        origin, objects = record.started_from, record.objects
        last = max([origin["step"] if origin else 0, *steps])
        # A run that is still going can log an evaluation between the two reads.
        logs["evaluations"] = [x for x in logs["evaluations"] if x["step"] <= last]
        unsolved = read_record(folder.never_solved, _check_never_solved)
        settings = folder.config().bindings()
        return cls(settings, **logs, never_solved=unsolved, started_from=origin, objects=objects)

    @property
    def seed(self) -> int:
        return self.settings["Run.seed"]

    @property
    def last_step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else self.first_step

    @property
    def first_step(self) -> int:
        return self.started_from["step"] if self.started_from else 0

    @property
    def gap(self) -> str:
        """The steps that the log lacks, whose costs are taken to be the median."""
        return missing_steps(self.metrics, self.last_step, self.first_step)

    @property
    def has_pass_rates(self) -> bool:
        """Otherwise no reward tells success from failure, and the run is judged by its reward."""
        is_logged = all(row.get("pass@1") is not None for row in self.evaluations)
        return is_logged and self.weight(self.deciding) >= 0  # older logs hold a penalty's rate

    @property
    def is_judged_by_teacher(self) -> bool:
        """Whether its KL from a teacher is all that was evaluated."""
        return any("teacher_kl" in row and row["reward"] is None for row in self.evaluations)

    @property
    def deciding(self) -> str | None:
        """The name of the reward that decides success, if the logs or the settings give one."""
        named = [row.get("success") for row in self.evaluations[-1:]]
        named += [self.settings.get("Data.success")]
        named += self.reward_names if len(self.reward_names) == 1 else []
        return next((name.removeprefix("rewards/") for name in named if name), None)

    def last(self, figure: str) -> float | None:
        """That of the last evaluation. A run that is judged by its reward has no pass@k."""
        is_known = self.has_pass_rates or not figure.startswith("pass@")
        return self.evaluations[-1].get(figure) if is_known else None

    def weight(self, reward: str | None) -> float:
        return self.settings.get("Data.reward_weights", {}).get(reward, 1)

    @property
    def evaluated_rollouts(self) -> int:
        """How many the last evaluation drew; 0 if the logs do not say."""
        greedy = self.settings.get("Run.eval_temperature") == 0
        samples = 1 if greedy else self.settings.get("Run.eval_samples", 0)
        return samples * self.evaluations[-1].get("questions", 0)

    @property
    def has_graded_reward(self) -> bool:
        """Whether the reward is more than success, which pass@1 shows already."""
        rows = [row for row in self.evaluations if row.get("reward") is not None]
        return not self.has_pass_rates or any(
            abs(row["reward"] - row["pass@1"]) > 1e-9 for row in rows
        )

    @property
    def reward_names(self) -> list[str]:
        """The keys of the log that hold each reward, such as "rewards/tidy"."""
        return [name for row in self.metrics[-1:] for name in row if name.startswith("rewards/")]

    def ends_as(self, run: Run) -> bool:
        """Whether it stopped, and was evaluated, at the step where `run` ends."""
        spent, steps = self.spent("rollouts"), run.steps
        if run.epochs and run.epochs == self.settings["Run.epochs"]:
            steps = self.settings["Run.steps"]  # what they came to
        if run.epochs and (epochs := self.series("epoch"))[1].size:
            steps = epochs[0][epochs[1] >= run.epochs - 1e-9].min(initial=self.last_step + 1)
        limit = np.searchsorted(spent, run.rollouts) if run.rollouts else steps
        evaluated = [row["step"] for row in self.evaluations[-1:]]
        return evaluated == [self.last_step] == [min(steps, int(limit))]

    @property
    def finished(self) -> bool:
        return self.ends_as(Config.from_bindings(self.settings).run)

    def spent(self, cost: str) -> np.ndarray:
        """The "rollouts", "tokens" or "seconds" of training up to each step, from step 0.

        A branch counts only its own steps.
        """
        each = (
            list(self._seconds_without_compiling())
            if cost == "seconds"
            else [sum(x["group_sizes"]) if cost == "rollouts" else x[cost] for x in self.metrics]
        )
        logged = {row["step"]: x for row, x in zip(self.metrics, each, strict=True)}
        usual = statistics.median_low(each or [0])
        steps = range(self.last_step + 1)
        return np.cumsum([logged.get(x, usual * (x > self.first_step)) for x in steps])

    def curve(self, cost: str, figure: str = "pass@1") -> tuple[np.ndarray, np.ndarray]:
        """What had been spent at each evaluation, and its figure."""
        rows = [row for row in self.evaluations if row.get(figure) is not None]
        return self.spent(cost)[[x["step"] for x in rows]], np.array([x[figure] for x in rows])

    def series(self, name: str, *, per_rollout: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The steps that logged a figure, and its values there. A list counts as its sum."""
        steps, values = [], []
        for row in self.metrics:
            value = sum(row[name]) if isinstance(row.get(name), list) else row.get(name)
            if value is not None and _is_usable(value, int | float):
                steps.append(row["step"])
                values.append(value / sum(row["group_sizes"]) if per_rollout else value)
        return np.array(steps, int), np.array(values, float)

    def _seconds_without_compiling(self) -> Iterator[float]:
        """Earlier releases did not time it, so their first step and slow ones count as usual."""
        usual = statistics.median_low([row["seconds"] for row in self.metrics] or [0])
        for row in self.metrics:
            if _is_usable(row.get("compile_seconds"), int | float):
                yield max(row["seconds"] - row["compile_seconds"], 0)
            elif row["step"] == 1 or row["seconds"] > SLOW_STEP * usual:
                yield usual
            else:
                yield row["seconds"]


ArmLogs = dict[str, list[RunLog]]  # each arm's seeds, with the baseline first


def _checked_rows(log: Log, kinds: dict[str, Any]) -> list[dict[str, Any]]:
    rows = log.rows()
    for row, (name, kind) in itertools.product(rows, kinds.items()):
        if not _is_usable(row.get(name), kind):
            raise InputError(f"{log.path} has no usable {name!r} at step {row['step']}")
    return rows


def _check_never_solved(record: dict[str, Any]) -> None:
    entries: list[tuple[object, type]] = [(record[x], int) for x in ("step", "asked", "count")]
    entries += [(x[key], kind) for x in record["questions"] for key, kind in _UNSOLVED.items()]
    if not all(isinstance(value, kind) for value, kind in entries):
        raise ValueError("an entry has the wrong type")


def _is_usable(value: object, kind: Any) -> bool:
    return isinstance(value, kind) and (not isinstance(value, float) or math.isfinite(value))


def find_arms(folders: Sequence[str]) -> ArmLogs:
    """The runs in or under `folders`, by name. A comparison's seeds share their arm's name."""
    arms: dict[Path, list[Path]] = {}
    for given in folders:
        root = resolved(any_path(given))
        found = [
            x.parent for depth in range(3) for x in sorted(root.glob("*/" * depth + "run.json"))
        ]
        if (root / ORDER_FILE).exists():
            order = read_text(root / ORDER_FILE).splitlines()
            found.sort(key=lambda run: [*order, run.parent.name].index(run.parent.name))
        if not found:
            raise InputError(f"{given!r} holds no run: give a --workdir of train or of compare")
        for run in found:
            is_seed = run.match(SEED_FOLDER.format("[0-9]*"))
            runs = arms.setdefault(run.parent if is_seed else run, [])
            runs += [run] * (run not in runs)
    depth = 1  # as much of the path as tells them apart
    while len({arm.parts[-depth:] for arm in arms}) < len(arms):
        depth += 1
    return {"/".join(arm.parts[-depth:]): _read_seeds(runs) for arm, runs in arms.items()}


def _read_seeds(folders: list[Path]) -> list[RunLog]:
    runs = list(map(RunLog.read, folders))
    for folder, run in zip(folders, runs, strict=True):
        for name, value in run.settings.items():
            if name not in ("Run.seed", *MAY_CHANGE_ON_RESUME) and value != runs[0].settings[name]:
                raise InputError(
                    f"{folders[0]} and {folder} differ in {name}, so they are not seeds of one "
                    "config: move one to a folder of its own"
                )
    return runs
