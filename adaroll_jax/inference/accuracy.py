"""pass@k and mean rewards on held-out questions, and intervals for them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import special

from adaroll_jax.data.question import Question
from adaroll_jax.rewards.scoring import Scores, success_of, tells_success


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


def pass_rates(success: np.ndarray, samples: int, k: int) -> np.ndarray:
    """Each question's pass@k. A rollout without a grade counts as not passed."""
    successes = (success == 1).reshape(-1, samples).sum(axis=1)
    return np.array([pass_at_k(s, samples, k) for s in successes])


def named_pass_rates(scores: Scores, samples: int, ks: Iterable[int]) -> dict[str, np.ndarray]:
    """As "pass@k", or else under the name of each reward that could be the one that decides.

    One that never reached 1 is left out, since it may never do so for a right reply either.
    """
    outcomes = {"": scores.success} if scores.tells_success else {}
    if scores.decided_by is None:
        for name, values in scores.parts.items():
            success = success_of(values)
            if name not in scores.penalties and tells_success(values) and (success == 1).any():
                outcomes[f"rewards/{name}/"] = success
    return {f"{of}pass@{k}": pass_rates(x, samples, k) for k in ks for of, x in outcomes.items()}


def evaluation_metrics(questions: list[Question], scores: Scores) -> dict[str, Any]:
    """From the same number of rollouts for each question, in order."""
    samples = len(scores.success) // len(questions)
    passes = named_pass_rates(scores, samples, reported_ks(samples))
    metrics: dict[str, Any] = {f"pass@{k}": None for k in reported_ks(samples)}
    metrics |= {name: mean_or_none(x) for name, x in passes.items()}
    ungraded = int(np.isnan(scores.reward).sum()) if scores.parts else 0
    metrics |= {"questions": len(questions), "ungraded": ungraded}
    metrics |= reward_metrics(scores) | {"grading_timeouts": int(scores.timed_out.sum())}
    if scores.failed is not None:
        metrics["failed_agents"] = int(scores.failed.sum())
    if len(scores.parts) > 1:
        metrics["success"] = None if scores.decided_by in scores.penalties else scores.decided_by
    if scores.penalties:
        metrics["penalties"] = list(scores.penalties)
    if levels := sorted({q.level for q in questions if q.level is not None}):
        for name, x in passes.items():
            metrics[f"{name}_by_level"] = {
                str(level): mean_or_none(x[[q.level == level for q in questions]])
                for level in levels
            }
    return metrics


def reported_ks(samples: int) -> list[int]:
    return sorted({1, min(8, samples), samples})


def reward_metrics(scores: Scores) -> dict[str, float | None]:
    """The mean of the weighted sum and of each reward, over the rollouts that have one."""
    named = {"reward": scores.reward} | {f"rewards/{k}": x for k, x in scores.parts.items()}
    return {name: mean_or_none(x[~np.isnan(x)]) for name, x in named.items()}


def mean_or_none(values: np.ndarray) -> float | None:
    return float(values.mean()) if values.size else None
