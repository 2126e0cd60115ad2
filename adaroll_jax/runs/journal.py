"""What a run logs as it goes. Every process makes these calls, and the leader writes."""

import contextlib
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any, TypedDict

import jax

from adaroll_jax.base import hosts
from adaroll_jax.base.errors import InputError
from adaroll_jax.base.paths import local_folder, write_text
from adaroll_jax.config.config import Config
from adaroll_jax.runs.folder import Record, RunFolder
from adaroll_jax.runs.lineage import Lineage
from adaroll_jax.runs.locks import occupy
from adaroll_jax.runs.logs import Log
from adaroll_jax.runs.records import write_record
from adaroll_jax.runs.trackers import check_trackers

Row = dict[str, Any]
SHARING_SECONDS = 10  # for a network file system to show a new file


class Snapshot(TypedDict):
    """What some steps log besides their metrics."""

    samples: list[Row]  # lines of training_samples.jsonl
    beliefs: Row  # a line of beliefs.jsonl
    never_solved: list[Row]  # the most tried of the questions with no success


class Journal:
    """Making one checks the folder and occupies it, until `stack` closes."""

    def __init__(
        self, folder: RunFolder, config: Config, record: Record, stack: contextlib.ExitStack
    ) -> None:
        self._folder, self._config, self._record = folder, config, record
        self._stack, self.first_step = stack, (record.started_from or {}).get("step", 0)
        _check_processes_agree(record)
        hosts.on_leader(self._open)
        if jax.process_count() > 1:
            self._check_shared()

    def begin(self, restored_step: int | None, held_out: list[Row], lineage: Lineage) -> None:
        """Drops what was logged after the state that is resumed. Any `held_out` rows are stored."""

        def begin() -> None:
            self._folder.begin(self._config, self._record, restored_step)
            lineage.write(self._folder.lineage)
            if held_out:
                write_text(self._folder.held_out, "".join(f"{json.dumps(x)}\n" for x in held_out))
            elif self._folder.held_out.exists():  # of a start that failed before its first step
                self._folder.held_out.unlink()

        hosts.on_leader(begin)

    def has_warm_start(self) -> bool:
        return hosts.on_leader(lambda: any(self._folder.warm_start.glob("*")))

    def warn_of_edits(self) -> None:
        hosts.on_leader(lambda: self._folder.warn_of_edits(self._record))

    def reward_edits(self) -> int:
        return hosts.on_leader(lambda: self._folder.reward_edits(self._record))

    def log_step(self, metrics: Row, snapshot: Snapshot | None, *, again: bool = False) -> None:
        """`again` says that an earlier attempt failed, perhaps after some of the snapshot."""

        def append(log: Log, rows: list[Row]) -> None:
            written = sum(row["step"] == metrics["step"] for row in log.rows()) if again else 0
            for row in rows[written:]:
                log.append(row)

        def log() -> None:
            self._confirm()
            if snapshot:
                append(self._folder.training_samples, snapshot["samples"])
                append(self._folder.beliefs, [snapshot["beliefs"]])
            self._folder.metrics.append(metrics)  # last: it says that the snapshot is all there

        hosts.on_leader(log)

    def store_never_solved(self, never_solved: Row) -> None:
        def store() -> None:
            self._confirm()
            write_record(self._folder.never_solved, never_solved)

        hosts.on_leader(store)

    def log_evaluation(self, evaluation: Row, samples: list[Row]) -> None:
        def log() -> None:
            self._confirm()
            for sample in samples:
                self._folder.samples.append(sample)
            self._folder.samples.flush()
            self._folder.evaluations.append(evaluation)  # last: it says that they are all there

        hosts.on_leader(log)

    def flush(self) -> None:
        """Before a checkpoint, so that none of its rows can be missing."""

        def flush() -> None:
            self._confirm()
            for log in self._folder.logs:
                log.flush()

        hosts.on_leader(flush)

    def rows(self, last_step: int) -> list[list[Row]]:
        """Those of the steps, and those of the evaluations."""
        logs = (self._folder.metrics, self._folder.evaluations)
        return hosts.on_leader(lambda: [log.rows(last_step) for log in logs])

    @contextlib.contextmanager
    def profiling(self, step: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if step == self._config.run.profile_step and hosts.is_leader():
                folder = stack.enter_context(local_folder(self._folder.profile))
                stack.enter_context(jax.profiler.trace(folder))
            yield

    def _open(self) -> None:
        folder = self._folder
        folder.check(self._config, self._record)  # before the lock, whose file is a change
        check_trackers(self._config.run)
        self._confirm = self._stack.enter_context(occupy(folder.path))
        folder.check(self._config, self._record)  # another run may have come and gone since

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
