"""Reads logged successes and attempts, a row for each question."""

import math
import re
from typing import Any

import numpy as np

from adaroll_jax.base.errors import InputError, warn_of
from adaroll_jax.base.paths import existing_file
from adaroll_jax.data.cells import present
from adaroll_jax.data.files.rows import column_name, file_rows, is_blank

SUCCESSES = ("successes",)
# In order of preference. A run's metrics.jsonl has a list in each row.
ATTEMPTS = ("attempts", "failures", "group_sizes")
_NUMBER = re.compile(r"\d{1,9}([.,]\d+)?([eE]\+?\d\d?)?")  # 16, 16.0, 16,00 or 1.6e+01
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SUM_LABELS = {"total", "totals", "grand_total", "subtotal"}


def read_pass_counts(file: str, encoding: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The successes and the attempts of each question that has been attempted."""
    counts: list[tuple[int, int]] = []
    untried, ungraded = [], []
    still_open: dict[str, int] = {}  # the last step's questions, and their places in `counts`
    for origin, row in file_rows(existing_file(file), SUCCESSES, ATTEMPTS, encoding=encoding):
        pairs, is_auto = _row_counts(row, origin), "likeness" in row
        has_no_success = row.get("accuracy", 0) is None and not is_auto
        if "group_sizes" in row and ("in_play" in row or has_no_success):
            raise InputError(
                f"{origin} is from a run that chose its questions or could not tell success, so "
                "its outcomes are no fair sample of pass rates. `adaroll difficulty` gives one."
            )
        if "group_sizes" in row and "failures" not in row and str(row.get("ungraded", 0)) != "0":
            ungraded.append(origin)  # its group sizes count rollouts that did not fail
            continue
        # A question may go on in the next step: any under "auto", and under "until_solved" one
        # that is unsolved.
        ids = row.get("question_ids") if is_auto or "give_up_after" in row else None
        names = list(map(str, ids)) if isinstance(ids, list) else []
        earlier, still_open = still_open, {}
        for name, (successes, attempts) in zip(names + [""] * len(pairs), pairs, strict=False):
            if not attempts:
                untried.append(origin)
                continue
            if (at := earlier.pop(name, len(counts))) == len(counts):
                counts.append((0, 0))
            counts[at] = (counts[at][0] + successes, counts[at][1] + attempts)
            if name and (is_auto or not successes):
                still_open[name] = at
    warn_of(untried, "Left out %d questions with no attempt")
    warn_of(ungraded, "Left out %d steps with ungraded rollouts")
    if not counts:
        raise InputError(f"{file} holds no question with an attempt")
    columns = np.array(counts)
    ends_in_a_plain_row = len(pairs) == 1 and "first_success" not in row
    if ends_in_a_plain_row and len(columns) > 3 and (columns[:-1].sum(axis=0) == columns[-1]).all():
        raise InputError(f"{origin} is the total of the rows above it: remove it")
    return columns[:, 0], columns[:, 1]


def _row_counts(row: dict[str, Any], origin: str) -> list[tuple[int, int]]:
    if any(isinstance(x, str) and column_name(x).rstrip(":") in _SUM_LABELS for x in row.values()):
        raise InputError(f"{origin} is a total, and would count as a question: remove it")
    _, wins = _counts(row, SUCCESSES, origin)
    name, others = _counts(row, ATTEMPTS, origin)
    if len(wins) != len(others):
        raise InputError(f"{origin} has {len(wins)} 'successes' for {len(others)} {name!r}")
    pairs = [(s, n + s if name == "failures" else n) for s, n in zip(wins, others, strict=True)]
    for successes, attempts in pairs:
        if successes > attempts:
            raise InputError(f"{origin} has {successes} successes in only {attempts} attempts")
    has_both = name == "attempts" and "failures" in map(column_name, row)
    if has_both and _counts(row, ("failures",), origin)[1] != [n - s for s, n in pairs]:
        raise InputError(f"{origin}: 'successes' and 'failures' do not add up to 'attempts'")
    return pairs


def _counts(row: dict[str, Any], names: tuple[str, ...], origin: str) -> tuple[str, list[int]]:
    """The first of `names` that the row has, and its count or list of counts."""
    keys = present(row, [[name] for name in names])
    name = column_name(keys[0]) if keys else names[0]
    if len(keys) != 1:
        raise InputError(
            f"{origin} must have one {name!r} field; it has {', '.join(row) or 'none'}"
        )
    value, counts = row[keys[0]], []
    for item in value if isinstance(value, list) else [value]:
        text = "" if is_blank(item) else str(item).strip()
        readable = _NUMBER.fullmatch(text) and not _MAYBE_THOUSANDS.fullmatch(text)
        count = float(text.replace(",", ".")) if readable else math.nan
        if not (count.is_integer() and count < 10**9):
            raise InputError(
                f"{origin}: {name!r} must be a whole number such as 16 or 1000, not {text[:40]!r}"
            )
        counts.append(int(count))
    return name, counts
