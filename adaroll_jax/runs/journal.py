"""What a run logs as it goes. Every process makes these calls, and the leader writes."""

import contextlib
import functools
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypedDict, TypeVar

import jax
from etils import epath

from adaroll_jax.base import hosts
from adaroll_jax.base.errors import InputError
from adaroll_jax.base.paths import local_folder, write_text
from adaroll_jax.config.config import Config
from adaroll_jax.runs.folder import SCORING, Record, RunFolder, saved_steps
from adaroll_jax.runs.lineage import Lineage
from adaroll_jax.runs.locks import occupy
from adaroll_jax.runs.logs import Log, Row, write_rows
from adaroll_jax.runs.records import write_record

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
SHARING_SECONDS = 10  # for a network file system to show a new file


class Snapshot(TypedDict):
    """What some steps log besides their metrics."""

    samples: list[Row]  # lines of training_samples.jsonl
    beliefs: Row  # a line of beliefs.jsonl
    never_solved: list[Row]  # the most tried of the questions with no success


def _on_leader(method: Callable[P, T]) -> Callable[P, T]:
    return lambda *given, **named: hosts.on_leader(functools.partial(method, *given, **named))


class Journal:
    """Making one checks the folder and occupies it, until `stack` closes."""

    def __init__(
        self, folder: RunFolder, config: Config, record: Record, stack: contextlib.ExitStack
    ) -> None:
        self._folder, self._config, self._record = folder, config, record
        self.first_step = (record.started_from or {}).get("step", 0)
        _check_processes_agree(record)
        self._open(stack)
        if jax.process_count() > 1:
            self._check_shared()
        self.reward_edits = self._count_reward_edits()

    @_on_leader
    def begin(self, restored_step: int | None, held_out: list[Row], lineage: Lineage) -> None:
        """Records the run, and drops what was logged after the state that is resumed."""
        folder, last = self._folder, -1 if restored_step is None else restored_step
        evaluated = max((row["step"] for row in folder.evaluations.rows(last)), default=-1)
        logs = [log for log in folder.logs if log.path.exists()]
        # All are read first, so that a damaged log leaves the folder as it is.
        kept = [log.rows(evaluated if log is folder.samples else last) for log in logs]
        record = self._record._replace(
            defaults_version=folder.defaults_version(), reward_edits=self.reward_edits
        )
        write_record(folder.record_file, record._asdict())
        note = f"# These were passed in Python, and replace their settings: {record.passed()}\n\n"
        write_text(folder.config_file, note * bool(record.passed()) + self._config.to_gin())
        for log, rows in zip(logs, kept, strict=True):
            write_rows(log.path, rows)
        write_record(folder.lineage, lineage._asdict())
        if held_out:
            write_rows(folder.held_out, held_out)
        elif folder.held_out.exists():  # of a start that failed before its first step
            folder.held_out.unlink()

    @_on_leader
    def starts_from_checkpoint(self) -> bool:
        """Whether the first weights are a parent's, or those of the warm start."""
        return bool(self._record.started_from) or any(self._folder.warm_start.glob("*"))

    @_on_leader
    def drop_warm_start(self) -> None:
        """Its checkpoint is of no use once the run has one of its own."""
        if any(self._folder.warm_start.glob("*")) and saved_steps(self._folder.checkpoints):
            epath.Path(self._folder.warm_start).rmtree()

    @_on_leader
    def warn_of_edits(self) -> None:
        """A fault may have been mended, so a run whose functions have changed is not refused."""
        for role in self._record.edited_since(self._folder.record()):
            logger.warning(
                "%s (%s) has changed since %s was last trained, so its earlier steps and "
                "figures came from other code.",
                *(role, self._record.objects[role]["name"], self._folder.path),
            )

    @_on_leader
    def log_step(self, metrics: Row, snapshot: Snapshot | None, *, again: bool = False) -> None:
        """`again` says that an earlier attempt failed, perhaps after some of the snapshot."""

        def append(log: Log, rows: list[Row]) -> None:
            written = sum(row["step"] == metrics["step"] for row in log.rows()) if again else 0
            for row in rows[written:]:
                log.append(row)

        self._confirm()
        if snapshot:
            append(self._folder.training_samples, snapshot["samples"])
            append(self._folder.beliefs, [snapshot["beliefs"]])
        self._folder.metrics.append(metrics)  # last: it says that the snapshot is all there

    @_on_leader
    def store_never_solved(self, never_solved: Row) -> None:
        self._confirm()
        write_record(self._folder.never_solved, never_solved)

    @_on_leader
    def log_evaluation(self, evaluation: Row, samples: list[Row]) -> None:
        self._confirm()
        for sample in samples:
            self._folder.samples.append(sample)
        self._folder.samples.flush()
        self._folder.evaluations.append(evaluation)  # last: it says that they are all there

    @_on_leader
    def flush(self) -> None:
        """Before a checkpoint, so that none of its rows can be missing."""
        self._confirm()
        for log in self._folder.logs:
            log.flush()

    @_on_leader
    def rows(self, last_step: int) -> list[list[Row]]:
        """Those of the steps, and those of the evaluations."""
        return [self._folder.metrics.rows(last_step), self._folder.evaluations.rows(last_step)]

    @contextlib.contextmanager
    def profiling(self, step: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if step == self._config.run.profile_step and hosts.is_leader():
                folder = stack.enter_context(local_folder(self._folder.profile))
                stack.enter_context(jax.profiler.trace(folder))
            yield

    @_on_leader
    def _open(self, stack: contextlib.ExitStack) -> None:
        folder = self._folder
        folder.check(self._config, self._record)  # before the lock, whose file is a change
        self._confirm = stack.enter_context(occupy(folder.path))
        folder.check(self._config, self._record)  # another run may have come and gone since

    @_on_leader
    def _count_reward_edits(self) -> int:
        if not self._folder.has_checkpoint():
            return 0
        before = self._folder.record()
        edited = self._record.edited_since(before)
        return before.reward_edits + any(role.startswith(SCORING) for role in edited)

    def _check_shared(self) -> None:
        """Each process saves its own part of a checkpoint, so all must see one folder."""
        name = hosts.on_leader(lambda: f".shared-{uuid.uuid4().hex}")
        marker, deadline = self._folder.path / name, time.monotonic() + SHARING_SECONDS
        hosts.on_leader(lambda: write_text(marker, ""))
        while not (seen := marker.exists()) and time.monotonic() < deadline:
            time.sleep(0.2)
        seen_by = hosts.gather_json(seen)
        hosts.on_leader(marker.unlink)
        if not all(seen_by):
            raise InputError(
                f"process {seen_by.index(False)} does not see process 0's run folder: give them "
                "all one --workdir, in a gs:// bucket or on a shared file system"
            )


def _check_processes_agree(record: Record) -> None:
    own = {name: repr(value) for name, value in record.settings.items()}
    own["their questions or tokenizer"] = record.data_fingerprint
    own["the objects that they were passed"] = repr(record.passed())
    everyones = hosts.gather_json(own)
    for process, theirs in enumerate(everyones):
        if differing := [name for name, value in everyones[0].items() if theirs.get(name) != value]:
            raise InputError(
                f"processes 0 and {process} differ in {differing[0]}: give them the same command "
                "and the same files"
            )
