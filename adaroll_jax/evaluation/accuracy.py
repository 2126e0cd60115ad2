"""pass@k on held-out questions, and intervals for it."""

import math
from typing import Any

import numpy as np
from scipy import special

from adaroll_jax.tasks.question import Question


def pass_at_k(successes: int, attempts: int, k: int) -> float:
    """The unbiased estimate 1 − C(failures, k) / C(attempts, k)."""
    return 1 - math.comb(attempts - successes, k) / math.comb(attempts, k)


def mean_with_interval(values: np.ndarray) -> tuple[float, float, float]:
    """The mean of one share for each question, and its 95% interval over questions like them.

    Clopper and Pearson's interval, at the number of coin flips that would have the same standard
    error. Unlike mean ± 2 errors, it holds up near 0 and 1.
    """
    mean, n = float(values.mean()), len(values)
    padded = np.append(values, [0, 1])  # a small sample can miss the rare extremes altogether
    flips = n * padded.mean() * (1 - padded.mean()) / padded.var()
    wins, losses = flips * mean, flips * (1 - mean)
    low = special.betaincinv(wins, losses + 1, 0.025) if wins else 0.0
    high = special.betaincinv(wins + 1, losses, 0.975) if losses else 1.0
    return mean, float(low), float(high)


def evaluation_metrics(questions: list[Question], outcomes: np.ndarray) -> dict[str, Any]:
    """From `outcomes` [questions, samples]. A rollout without a grade counts as not passed."""
    successes, samples = (outcomes == 1).sum(axis=1), outcomes.shape[1]
    passes = {k: np.array([pass_at_k(s, samples, k) for s in successes]) for k in (1, 8)}
    metrics: dict[str, Any] = {f"pass@{k}": mean_or_none(x) for k, x in passes.items()}
    metrics |= {"questions": len(questions), "ungraded": int(np.isnan(outcomes).sum())}
    if levels := sorted({q.level for q in questions if q.level is not None}):
        for k, x in passes.items():
            metrics[f"pass@{k}_by_level"] = {
                str(level): mean_or_none(x[[q.level == level for q in questions]])
                for level in levels
            }
    return metrics


def mean_or_none(values: np.ndarray) -> float | None:
    return float(values.mean()) if values.size else None
