"""The paper's analysis: how many attempts a question takes to be solved for the first time."""

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.inference.accuracy import mean_with_interval
from adaroll_jax.sampling.sampler import SampledBatch
from adaroll_solver import Beta

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MANY = 8  # attempts: GRPO's usual group


class Attempts(NamedTuple):
    """One question's. A rollout without a grade is no attempt."""

    successes: int
    attempts: int
    first_success: int | None  # counted from 1, in the order in which they were started


def attempts_by_question(batch: SampledBatch) -> list[Attempts]:
    scores = batch.scores
    if scores.decided_by is None or scores.decided_by in scores.penalties:
        raise InputError(
            "Attempts are counted up to a success, and no reward decides that. Name one in "
            "Data.success that reaches 1 for a right reply, and whose weight is not negative."
        )
    rows = []
    for _, group in itertools.groupby(batch.rollouts, lambda rollout: rollout.group):
        outcomes = np.array([rollout.success for rollout in group if not np.isnan(rollout.success)])
        first = int(outcomes.argmax()) + 1 if outcomes.any() else None
        rows.append(Attempts(int(outcomes.sum()), len(outcomes), first))
    return rows


def shares(rows: list[Attempts], cap: int) -> dict[str, Any]:
    """Each share of the questions, with its 95% interval; None where the cap hides it."""

    def share(marks: np.ndarray) -> dict[str, float]:
        return dict(zip(("share", "low", "high"), mean_with_interval(marks), strict=True))

    first = _first_successes(rows)
    return {
        "first_attempt": share(first == 1),
        f"{MANY}_or_more": share(first >= MANY) if cap >= MANY - 1 else None,
        "beyond_cap": share(first > cap),
    }


def plot(rows: list[Attempts], cap: int, prior: Beta | None, title: str) -> "Figure":
    """The share first solved in each doubling of attempts, beside what the prior predicts."""
    from matplotlib.figure import Figure

    ends = np.unique(np.append(2 ** np.arange(cap.bit_length()), cap))
    before = np.append(0, ends)
    measured = np.bincount(np.searchsorted(ends, _first_successes(rows)), minlength=len(before))
    spans = [f"{a + 1}–{b}" if a + 1 < b else f"{b}" for a, b in itertools.pairwise(before)]
    labels = [
        f"{span}\n{count / len(rows):.1%}"
        for span, count in zip([*spans, f"over {cap}"], measured, strict=True)
    ]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.bar(labels, measured / len(rows), label="measured")
    if prior:
        unsolved = np.append(np.exp(prior.log_evidence(0, before)), 0)
        axes.plot(labels, -np.diff(unsolved), "o", color="C1", label=f"fitted {prior}")
    axes.set(xlabel="attempts to the first success", ylabel=f"share of {len(rows):,} questions")
    axes.set_title(title, parse_math=False)
    axes.legend()
    return figure


def _first_successes(rows: list[Attempts]) -> np.ndarray:
    return np.array([row.first_success or np.inf for row in rows])
