"""A run's folder: what it holds, and whether a config may resume it."""

import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.migrations import (
    DEFAULTS_VERSION,
    EARLIER_DEFAULTS,
    MOVED_NAMES,
    as_they_ran,
    current_name,
)
from adaroll_jax.base.paths import any_path, in_bucket, user_path, write_text
from adaroll_jax.config.config import Config
from adaroll_jax.model.settings import TEXT_VERSION, TINY
from adaroll_jax.runs.fingerprints import Described, has_changed
from adaroll_jax.runs.logs import Log

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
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


class Record(NamedTuple):
    """What run.json holds, and what a resume is checked against."""

    settings: dict[str, Any]
    data_fingerprint: str
    objects: dict[str, Described]  # by role, such as "optimizer" or "rewards/tidy"
    text_version: int  # of the rules by which its rows and tokens are read; see `TEXT_VERSION`
    defaults_version: int = DEFAULTS_VERSION
    base: dict[str, Any] | None = None  # as `BaseModel.description` gives it
    revision: str | None = None  # of a hub's model
    reward_edits: int = 0  # the resumes at which a reward's code had changed
    started_from: dict[str, Any] | None = None  # a branch's "run" and "step"

    def passed(self) -> list[str]:
        return [role for role, described in self.objects.items() if described["passed"]]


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
        self._config, self._record = self.path / "config.gin", self.path / "run.json"

    def check(self, config: Config, now: Record) -> None:
        """Refuses a folder that holds anything but this run. Writes nothing."""
        for folder in (self.path, self.checkpoints):
            if folder.exists() and not folder.is_dir():
                raise InputError(f"{folder} is a file: choose another run folder")
        saved = list(self.checkpoints.glob("*"))
        if not self._record.exists():
            logs = [log.path for log in self.logs]
            ours = (self._config, *logs, self.never_solved, self.held_out, *saved)
            ours += (self.lineage, self.warm_start, self.warm_start_log.path)
            if found := [path for path in ours if path.exists()]:
                raise InputError(
                    f"{self.path} has no run.json, so it is not a run to resume, and a new run "
                    f"would overwrite its {found[0].name}: choose another folder"
                )
            return
        record = self.record()
        logged, saved = len(self.metrics.rows()), list(filter(is_whole, saved))
        if not self.has_checkpoint() and not logged:
            return  # it failed before its first step, perhaps for a setting that must now change

        branch = (
            f"To change it, branch it: use a new folder, with Run.start_from = {str(self.path)!r}."
        )
        if sorted(record.passed()) != sorted(now.passed()):
            raise InputError(
                f"{self.path} holds a run that was passed {_listed(record)} in Python, and this "
                f"one is passed {_listed(now)}. Repeat that call. {branch}"
            )
        # Settings that the record's release lacked ran at their defaults.
        before = _as_json(Config().bindings() | record.settings)
        # A base may move. Under LoRA its weights are then checked, and otherwise they are not read.
        source = before["Model.source"]
        is_gone = record.base and not (
            record.revision or source == TINY or user_path(source).exists()
        )
        if saved and (config.model.lora_rank or is_gone):
            before["Model.source"] = config.model.source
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

    def check_base(self, now: dict[str, Any]) -> None:
        """A later release may describe more of a model, so only what both describe is compared."""
        for name, value in (self.record().base or {}).items():
            if now.get(name, value) != value:
                raise InputError(
                    f"Model.source differs in its {name} from the model that {self.path} began "
                    "with. Put that model back."
                )

    def revision(self, config: Config) -> str | None:
        """That of the hub's model which this run began with, if `config` still names it."""
        if not self.has_checkpoint():
            return None
        record = self.record()
        return record.revision if record.settings["Model.source"] == config.model.source else None

    def reward_edits(self, now: Record) -> int:
        if not self.has_checkpoint():
            return 0
        before = self.record()
        roles = before.objects.keys() & now.objects.keys()
        scoring = (role for role in roles if role.startswith(("rewards/", "environment")))
        edited = any(has_changed(before.objects[x], now.objects[x]) for x in scoring)
        return before.reward_edits + edited

    def has_checkpoint(self) -> bool:
        saved = [*self.checkpoints.glob("*"), *self.warm_start.glob("*")]
        return self._record.exists() and any(map(is_whole, saved))

    def drop_warm_start(self) -> None:
        """Its checkpoint is of no use once the run has one of its own."""
        if any(self.warm_start.glob("*")) and any(map(is_whole, self.checkpoints.glob("*"))):
            epath.Path(self.warm_start).rmtree()

    def warn_of_edits(self, now: Record) -> None:
        """A fault may have been mended, so a run whose functions have changed is not refused."""
        before = self.record().objects
        for role, described in now.objects.items():
            if role in before and has_changed(before[role], described):
                logger.warning(
                    "%s (%s) has changed since %s was last trained, so its earlier steps and "
                    "figures came from other code.",
                    *(role, described["name"], self.path),
                )

    def text_version(self) -> int:
        """A run that has begun keeps its own, so that its questions and weights stay the same."""
        return self.record().text_version if self.has_checkpoint() else TEXT_VERSION

    def with_own_defaults(self, config: Config) -> Config:
        """`config` as it was meant when this run began, if the defaults have changed since."""
        if not (changed := EARLIER_DEFAULTS.get(self._defaults_version())):
            return config
        given, defaults, stored = config.bindings(), Config().bindings(), self.record().settings
        relied_on = [name for name in changed if name in stored and given[name] == defaults[name]]
        return config.replace({name: stored[name] for name in relied_on})

    def _defaults_version(self) -> int:
        version = self.record().defaults_version if self._record.exists() else DEFAULTS_VERSION
        is_kept = version == DEFAULTS_VERSION or self.has_checkpoint()
        return version if is_kept or self.metrics.rows() else DEFAULTS_VERSION

    def held_out_rows(self) -> list[Any]:
        """The rows that a run held out of those that it was passed in Python."""
        try:
            return list(map(json.loads, self.held_out.read_bytes().splitlines()))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.held_out} is damaged ({first_line(error)})") from None

    def config(self) -> Config:
        """The settings that the run last began or resumed with."""
        return Config.from_bindings(self.record().settings)

    def begin(self, config: Config, record: Record, restored_step: int | None) -> None:
        """Records the settings, and drops what was logged after the state that is resumed."""
        last = -1 if restored_step is None else restored_step
        evaluated = max((row["step"] for row in self.evaluations.rows(last)), default=-1)
        logs = [log for log in self.logs if log.path.exists()]
        kept = [log.rows(evaluated if log is self.samples else last) for log in logs]
        record = record._replace(
            defaults_version=self._defaults_version(), reward_edits=self.reward_edits(record)
        )
        stored = {"format_version": FORMAT_VERSION, **record._asdict()}
        write_text(self._record, json.dumps(stored, indent=1) + "\n")
        note = f"# These were passed in Python, and replace their settings: {record.passed()}\n\n"
        write_text(self._config, note * bool(record.passed()) + config.to_gin())
        for log, rows in zip(logs, kept, strict=True):
            write_text(log.path, "".join(json.dumps(row) + "\n" for row in rows))

    def record(self) -> Record:
        try:
            record = json.loads(self._record.read_bytes())
            if (version := record["format_version"]) == FORMAT_VERSION:
                objects = {k: Described(**x) for k, x in dict(record.get("objects", {})).items()}  # type: ignore[typeddict-item]
                defaults = record.get("defaults_version", 1)
                return Record(
                    as_they_ran(dict(record["settings"]), defaults),
                    record["data_fingerprint"],
                    objects,
                    record.get("text_version", 1),
                    defaults,
                    record.get("base"),
                    record.get("revision"),
                    record.get("reward_edits", 0),
                    record.get("started_from"),
                )
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(
                f"{self._record} is damaged ({first_line(error)}): choose another folder"
            ) from None
        raise InputError(
            f"{self._record} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}: upgrade adaroll-jax"
        )


def is_whole(checkpoint: Path) -> bool:
    """Orbax renames a finished checkpoint on a disk, and marks it in a bucket."""
    marked = not in_bucket(checkpoint) or (checkpoint / "commit_success.txt").exists()
    return checkpoint.name.isdigit() and marked


def _listed(record: Record) -> str:
    return ", ".join(record.passed()) or "nothing"


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """As run.json would hold them, with each moved name under its current one."""
    text = json.dumps(settings)
    for old, new in MOVED_NAMES.items():
        text = text.replace(json.dumps(old), json.dumps(new))
    return json.loads(text)
