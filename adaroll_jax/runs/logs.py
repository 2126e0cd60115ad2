"""A run's JSON Lines files."""

import itertools
import json
import math
import operator
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from adaroll_jax.base.errors import InputError, some_of
from adaroll_jax.base.paths import in_bucket, naming, write_text

Row = dict[str, Any]
UPLOAD_SECONDS = 10  # a bucket takes at most one write a second to an object


class Log:
    """Each row has a `step`. In a bucket, rows wait a little and then the file is rewritten."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting, self._uploaded = "", -math.inf

    def append(self, row: Row) -> None:
        line = json.dumps(row, allow_nan=False) + "\n"
        if in_bucket(self.path):
            self._waiting += line
            if time.monotonic() - self._uploaded > UPLOAD_SECONDS:
                self.flush()
        else:
            with naming(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write(line)

    def flush(self) -> None:
        """After this, the rows outlive the machine."""
        if self._waiting:
            write_text(self.path, self._read().decode() + self._waiting)
            self._waiting, self._uploaded = "", time.monotonic()
        elif not in_bucket(self.path) and self.path.exists():
            with naming(self.path), self.path.open("ab") as file:
                os.fsync(file.fileno())

    def rows(self, last_step: float = math.inf) -> list[Row]:
        lines = re.split(rb"\r\n?|\n", self._read())
        rows = []
        for number, line in enumerate(lines, start=1):
            try:
                row = json.loads(line)
                rows.append(row | {"step": int(row["step"])})
            except (ValueError, KeyError, TypeError, RecursionError):
                if line.strip() and number < len(lines):  # a kill can leave the last one unfinished
                    raise InputError(
                        f"{self.path} line {number} is damaged: mend it or remove it"
                    ) from None
        return [row for row in rows if row["step"] <= last_step]

    def _read(self) -> bytes:
        with naming(self.path, "read"):
            return self.path.read_bytes() if self.path.exists() else b""


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def best_evaluations(evaluations: list[Row], figure: str | None) -> list[Row]:
    """The first at which `figure` was highest, for each version of the rewards in turn.

    An edit may have rescaled them. Once pass@k is missing, the reward stands in for it.
    """
    if figure is None:
        return []
    best = []
    for edits in sorted({row.get("reward_edits", 0) for row in evaluations}):
        rows = [row for row in evaluations if row.get("reward_edits", 0) == edits]
        known = list(itertools.takewhile(lambda row: row.get(figure) is not None, rows))
        kept = _best(known, figure)  # the other checkpoints up to there may be gone
        if later := rows[len(known) :]:
            kept = _best(kept + later, re.sub(r"pass@\d+$", "reward", figure))
        best += kept
    return best


def _best(rows: list[Row], figure: str) -> list[Row]:
    """The first with the highest figure, or the lowest if it is a cost; empty if none has it."""
    if not (known := [row for row in rows if row.get(figure) is not None]):
        return []
    is_penalty = figure.partition("rewards/")[2] in known[0].get("penalties", ())
    is_penalty |= figure.rpartition("/")[2] == "teacher_kl"
    return [(min if is_penalty else max)(known, key=operator.itemgetter(figure))]


def missing_steps(rows: list[Row], last_step: int, after: int = 0) -> str:
    """The steps from `after` up to `last_step` that have no row, as in "3 to 5, 9", if any."""
    logged = sorted({after, last_step + 1, *(row["step"] for row in rows)})
    gaps = [(a + 1, b - 1) for a, b in itertools.pairwise(logged) if b - a > 1]
    return some_of([f"{first} to {last}" if first < last else f"{first}" for first, last in gaps])
