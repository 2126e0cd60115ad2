"""A run's folder: what it holds, and whether a config may resume it."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.migrations import (
    DEFAULTS_VERSION,
    EARLIER_DEFAULTS,
    MOVED_NAMES,
    as_they_ran,
    current_name,
    with_implied_strategy,
)
from adaroll_jax.base.paths import any_path, in_bucket, resolved, user_path
from adaroll_jax.config.config import Config
from adaroll_jax.model.settings import TINY
from adaroll_jax.model.source_adapter import SourceAdapter
from adaroll_jax.runs.fingerprints import Described, has_changed
from adaroll_jax.runs.kept_adapter import kept_adapter
from adaroll_jax.runs.logs import Log
from adaroll_jax.runs.records import read_record

# These change how long a run is or where it is computed, and not what it computes.
MAY_CHANGE_ON_RESUME = (
    "Run.steps",
    "Run.epochs",
    "Run.start_from",  # with the next, read only until the branch has a checkpoint
    "Run.start_step",
    "Run.rollouts",
    "Run.tensorboard",
    "Run.wandb_project",
    "Run.checkpoint_every",
    "Run.keep_checkpoints",
    "Run.eval_every",
    "Run.callbacks",
    "Run.max_failed_steps",
    "Data.grading_workers",
    "Data.reward_workers",
    "Data.reward_seconds",
    "Model.remat",
    "Model.attention",
    "Model.decode_tensor",
    "Model.deterministic",
    "Data.turn_seconds",
    "Model.dtype",
    "Sampling.halvings",
    "Sampling.slots",
    "Sampling.decode_steps",
    "Sampling.waiting_share",
    "Run.profile_step",
    "Optimizer.micro_batch",
    "Mesh.sampling",
    "Mesh.data",
    "Mesh.fsdp",
    "Mesh.tensor",
)
SCORING = ("rewards/", "environment", "agent")  # how the roles of what gives rewards begin


class Record(NamedTuple):
    """What run.json holds, and what a resume is checked against."""

    settings: dict[str, Any]
    data_fingerprint: str
    objects: dict[str, Described]  # by role, such as "optimizer" or "rewards/tidy"
    text_version: int  # of the rules by which its model and tokens are read; see `TEXT_VERSION`
    rows_version: int  # of those for its rows; see `data/earlier_rules.py`
    defaults_version: int = DEFAULTS_VERSION
    base: dict[str, Any] | None = None  # as `BaseModel.description` gives it
    revision: str | None = None  # of a hub's model
    reward_edits: int = 0  # the resumes at which a reward's code had changed
    started_from: dict[str, Any] | None = None  # a branch's `Origin`, with its "run" and "step"
    teacher: dict[str, Any] | None = None  # as `FrozenTeacher.description` gives it
    taught_stops: Sequence[int] = ()  # the stop tokens that the model has from its teachers

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """An entry that the first release did not write has the value that it had then."""
        entries: dict[str, Any] = {"objects": {}, "text_version": 1, "defaults_version": 1}
        entries |= {name: x for name, x in stored.items() if name in cls._fields}
        entries.setdefault("rows_version", entries["text_version"])
        entries["settings"] = as_they_ran(dict(entries["settings"]), entries["defaults_version"])
        entries["objects"] = {role: dict(x) for role, x in entries["objects"].items()}
        return cls(**entries)

    def passed(self) -> list[str]:
        return [role for role, described in self.objects.items() if described["passed"]]

    def edited_since(self, before: Self) -> list[str]:
        """The roles whose code has changed."""
        shared = (role for role in self.objects if role in before.objects)
        return [role for role in shared if has_changed(before.objects[role], self.objects[role])]


class RunFolder:
    """The paths of a run's files. Making one touches nothing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = any_path(path)
        self.metrics = Log(self.path / "metrics.jsonl")
        self.evaluations = Log(self.path / "eval.jsonl")
        self.samples = Log(self.path / "samples.jsonl")
        self.training_samples = Log(self.path / "training_samples.jsonl")
        self.beliefs = Log(self.path / "beliefs.jsonl")
        self.logs = (
            self.samples,
            self.evaluations,
            self.metrics,
            self.training_samples,
            self.beliefs,
        )
        self.never_solved = self.path / "never_solved.json"
        self.checkpoints = self.path / "checkpoints"
        self.warm_start, self.lineage = self.path / "warm_start", self.path / "rows.json"
        self.warm_start_log = Log(self.path / "warm_start.jsonl")
        self.profile = self.path / "profile"
        self.held_out = self.path / "held_out.jsonl"
        self.config_file, self.record_file = self.path / "config.gin", self.path / "run.json"

    def check(self, config: Config, now: Record) -> None:
        """Refuses a folder that holds anything but this run. Writes nothing."""
        for folder in (self.path, self.checkpoints):
            if folder.exists() and not folder.is_dir():
                raise InputError(f"{folder} is a file: choose another run folder")
        if not self.record_file.exists():
            logs = [log.path for log in self.logs]
            ours = (self.config_file, *logs, self.never_solved, self.held_out, self.lineage)
            ours += (*self.checkpoints.glob("*"), self.warm_start, self.warm_start_log.path)
            if found := [path for path in ours if path.exists()]:
                raise InputError(
                    f"{self.path} has no run.json, so it is not a run to resume, and a new run "
                    f"would overwrite its {found[0].name}: choose another folder"
                )
            return
        record = self.record()
        logged, saved = len(self.metrics.rows()), saved_steps(self.checkpoints)
        if not self.has_checkpoint() and not logged:
            return  # it failed before its first step, perhaps for a setting that must now change

        branch = f"To change it, {self.how_to_branch(config)}."
        if sorted(record.passed()) != sorted(now.passed()):
            raise InputError(
                f"{self.path} holds a run that was passed {_listed(record)} in Python, and this "
                f"one is passed {_listed(now)}. Repeat that call. {branch}"
            )
        # Settings that the record's release lacked ran at their defaults.
        before = _as_json(Config().bindings() | record.settings)
        if saved and self.may_move_base(config):
            before["Model.source"] = config.model.source
        if now.teacher and record.teacher:  # it may have moved
            if name := _first_difference(record.teacher, now.teacher, "revision"):
                raise InputError(
                    f"The teacher {config.teacher.source!r} differs in its {name} from the one "
                    f"that {self.path} began with. Put that teacher back. {branch}"
                )
            before["Teacher.source"] = config.teacher.source
        if before["Run.steps"] <= (record.started_from or {}).get("step", 0):  # it only fine-tuned
            before["Optimizer.decay_steps"] = config.optimizer.decay_steps
        if (parent := config.run.start_from) not in (None, before["Run.start_from"]):
            own = (record.started_from or {}).get("run")
            if not own or (any_path(own).exists() and resolved(any_path(parent)) != any_path(own)):
                raise InputError(
                    f"{self.path} holds a run that did not start from {parent}. Give the branch a "
                    "folder of its own."
                )
        changed = [
            f"{name} = {before[name]!r} (now {value!r})"
            for name, value in _as_json(config.bindings()).items()
            if name not in MAY_CHANGE_ON_RESUME and value != before[name]
        ]
        if changed:
            raise InputError(
                f"{self.path} holds a run with {', '.join(changed)}. "
                f"Resume it with its own config.gin. {branch}"
            )
        self.check_base(now.base or {})
        if now.data_fingerprint != record.data_fingerprint:
            raise InputError(
                f"{self.path} holds a run whose questions or tokenizer have since changed. "
                f"Put back the ones it used. {branch}"
            )
        for role in sorted({"allocator", "optimizer"} & record.objects.keys() & now.objects.keys()):
            old, new = (current_name(x.objects[role]["name"]) for x in (record, now))
            if old != new:
                raise InputError(
                    f"{self.path} holds the state of the {role} {old}, which {new} cannot take "
                    "over. Pass the same one, or choose another folder."
                )
        # A run that stopped before its first checkpoint starts again, and repeats what it logged.
        first_save = before["Run.checkpoint_every"] or before["Run.steps"]
        if not saved and logged > min(first_save, config.run.steps):
            raise InputError(
                f"{self.path} has logged {logged} steps but has no checkpoint, and starting again "
                "would erase them. Put its checkpoints back, or choose another folder."
            )

    def may_move_base(self, config: Config) -> bool:
        """Under LoRA its weights are then checked, and otherwise they are not read."""
        record = self.record()
        source = record.settings["Model.source"]
        is_there = record.revision or source == TINY or user_path(source).exists()
        is_gone = record.base and not is_there
        return bool(is_gone or config.model.lora_rank or kept_adapter(self.path))

    def how_to_branch(self, config: Config) -> str:
        """A remedy. If this run is itself a branch, `config` may name a step of its parent's."""
        step = " and Run.start_step = None" * (config.run.start_step is not None)
        return f"branch it: use a new folder, with Run.start_from = {str(self.path)!r}{step}"

    def check_base(self, now: dict[str, Any]) -> None:
        if name := _first_difference(self.record().base or {}, now):
            raise InputError(
                f"Model.source differs in its {name} from the model that {self.path} began with. "
                "Put that model back."
            )

    def has_checkpoint(self) -> bool:
        saved = saved_steps(self.checkpoints) or saved_steps(self.warm_start)
        return self.record_file.exists() and bool(saved)

    def as_begun(self, config: Config) -> tuple[int, str | None, SourceAdapter | None]:
        """The run's text version, its model's revision on the hub, and any adapter it began from.

        A run keeps these, so that its tokens and weights stay the same.
        """
        record = self.record()
        is_same_model = record.settings["Model.source"] == config.model.source
        revision = record.revision if is_same_model else None
        return record.text_version, revision, kept_adapter(self.path)

    def with_own_defaults(self, config: Config) -> Config:
        """`config` as it was meant when this run began, if the defaults have changed since."""
        if (version := self.defaults_version()) == DEFAULTS_VERSION:
            return config
        given, defaults, stored = config.bindings(), Config().bindings(), self.record().settings
        changed = (name for name in EARLIER_DEFAULTS.get(version, ()) if name in stored)
        relied_on = {name: stored[name] for name in changed if given[name] == defaults[name]}
        return Config.from_bindings(with_implied_strategy(given, version) | relied_on)

    def defaults_version(self) -> int:
        version = self.record().defaults_version if self.record_file.exists() else DEFAULTS_VERSION
        is_kept = version == DEFAULTS_VERSION or self.has_checkpoint()
        return version if is_kept or self.metrics.rows() else DEFAULTS_VERSION

    def began_under_earlier_auto(self) -> bool:
        """That switched between two rules, and no longer exists."""
        return self.defaults_version() == 2 and self.config().allocation.strategy == "auto"

    def held_out_rows(self) -> list[Any]:
        """The rows that a run held out of those that it was passed in Python."""
        try:
            return list(map(json.loads, self.held_out.read_bytes().splitlines()))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.held_out} is damaged ({first_line(error)})") from None

    def config(self) -> Config:
        """The settings that the run last began or resumed with."""
        return Config.from_bindings(self.record().settings)

    def record(self) -> Record:
        if stored := read_record(self.record_file, Record.from_json, "choose another folder"):
            return Record.from_json(stored)
        raise InputError(f"{self.path} is not a run's folder: it has no run.json")


def saved_steps(checkpoints: Path) -> list[int]:
    return sorted(int(x.name) for x in checkpoints.glob("[0-9]*") if is_whole(x))


def is_whole(checkpoint: Path) -> bool:
    """Orbax renames a finished checkpoint on a disk, and marks it in a bucket."""
    marked = not in_bucket(checkpoint) or (checkpoint / "commit_success.txt").exists()
    return checkpoint.name.isdigit() and marked


def _first_difference(before: dict[str, Any], now: dict[str, Any], but: str = "") -> str | None:
    """A later release may describe more of a model, so only what both describe is compared."""
    return next((name for name, x in before.items() if now.get(name, x) != x and name != but), None)


def _listed(record: Record) -> str:
    return ", ".join(record.passed()) or "nothing"


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """As run.json would hold them, with each moved name under its current one."""
    text = json.dumps(settings)
    for old, new in MOVED_NAMES.items():
        text = text.replace(json.dumps(old), json.dumps(new))
    return json.loads(text)
