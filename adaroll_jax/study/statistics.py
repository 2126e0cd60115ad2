"""A comparison's figures: each arm's means, its verdicts, and the cost of an accuracy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from adaroll_jax.study.history import History
from adaroll_jax.study.intervals import (
    ANY_NUMBER,
    DIFFERENCE_OF_SHARES,
    NARROWEST,
    SHARE,
    Estimate,
    estimate,
    seeds_to_decide,
    verdict,
)
from adaroll_jax.study.wording import describe, table

# With three names that were defined here, and that programs still import from here.
__all__ = ["cost_to_reach", "describe", "estimate", "on_one_grid", "summarise", "table"]

RESAMPLES = 1000
CURVE_POINTS = 401


def on_one_grid(
    runs: Sequence[History], cost: str, figure: str = "pass@1"
) -> tuple[np.ndarray, ...]:
    """Costs [points] up to the runs' mean total, and each run's figure there [runs, points]."""
    curves = [run.curve(cost, figure) for run in runs]
    grid = np.linspace(0, np.mean([spent[-1] for spent, _ in curves]), CURVE_POINTS)
    return grid, np.array([np.interp(grid, *curve) for curve in curves])


def cost_to_reach(runs: Sequence[History], cost: str, target: float) -> Estimate:
    """Where the mean curve first reaches `target`, with an interval from resampling the seeds."""
    costs = _first_reached(runs, cost, target).round()
    low, high = _interval(costs)
    if len(runs) == 1:
        low = high = np.inf
    elif low == high < np.inf:  # seeds that agree still only place it between two evaluations
        evaluated = runs[0].curve(cost)[0]
        low = evaluated[evaluated < low].max(initial=0)
        high = min(evaluated[evaluated > high], default=np.inf)
    figures = zip(("mean", "low", "high"), (costs[0], low, high), strict=True)
    return {name: int(x) if np.isfinite(x) else None for name, x in figures}


def times_cheaper(
    runs: Sequence[History], baseline: Sequence[History], cost: str, target: float | None
) -> Estimate:
    """The baseline's cost to reach `target` over that of `runs`, on the seeds that both have.

    The interval is from resampling the seeds in pairs. With no `target`, each resample has its own:
    the baseline's last pass@1. The ratio is 0 if only the baseline gets there, and None if the
    baseline never does, or starts there.
    """
    theirs = {run.seed: run for run in baseline}
    if not (runs := [run for run in runs if run.seed in theirs]):
        return estimate([])
    baseline = [theirs[run.seed] for run in runs]
    targets = _last_means(baseline) if target is None else target
    needed = _first_reached(baseline, cost, targets)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(needed > 0, needed / _first_reached(runs, cost, targets), np.nan)
    low, high = _interval(np.where(np.isnan(ratios), 1, ratios))  # NaN: neither is ahead
    figures = {"mean": ratios[0], "low": low, "high": high}
    known = figures.keys() if len(runs) > 1 else ["mean"]
    return {k: float(x) if k in known and np.isfinite(x) else None for k, x in figures.items()}


def _resamples(seeds: int) -> np.ndarray:
    """[1 + RESAMPLES, seeds]: the seeds as they are, and then drawn with replacement."""
    drawn = np.random.default_rng(0).integers(seeds, size=(RESAMPLES, seeds))
    return np.vstack([np.arange(seeds), drawn])


def _interval(resampled: np.ndarray) -> np.ndarray:
    return np.sort(resampled[1:])[[RESAMPLES // 40, -RESAMPLES // 40]]


def _last_means(runs: Sequence[History]) -> np.ndarray:
    last = np.array([run.evaluations[-1]["pass@1"] for run in runs])
    return last[_resamples(len(runs))].mean(axis=1)


def _first_reached(runs: Sequence[History], cost: str, target: float | np.ndarray) -> np.ndarray:
    """For each of `_resamples`, where its mean curve first reaches its target; inf if never."""
    grid, curves = on_one_grid(runs, cost)
    means, least = curves[_resamples(len(runs))].mean(axis=1), np.subtract(target, 1e-9)
    reached = (least <= means.T).T
    # Seeds spend unequal totals, so the mean of their last figures belongs at the mean total.
    reached[:, -1] |= _last_means(runs) >= least
    return np.where(reached.any(axis=1), grid[reached.argmax(axis=1)], np.inf)


def summarise(arms: dict[str, list[History]], target: float | None = None) -> dict[str, Any]:
    """Each arm's last evaluation, and its difference from the first arm's on the same seeds."""
    baseline = next(iter(arms.values()))
    goal = float(_last_means(baseline)[0]) if target is None else target
    graded = any(run.has_graded_reward for runs in arms.values() for run in runs)

    def summary(runs: list[History]) -> dict[str, Any]:
        lasts = [run.evaluations[-1] for run in runs]
        result: dict[str, Any] = {"seeds": [run.seed for run in runs]}
        for name in ("pass@1", "pass@8", "reward"):
            result |= _figure(name, runs, baseline, is_share=name != "reward" or not graded)
        for name in ("pass@1", "pass@8"):
            levels = [last.get(f"{name}_by_level", {}) for last in lasts]
            least = _resolution(runs[0], name)
            result[f"{name}_by_level"] = {
                level: estimate([x[level] for x in levels if level in x], SHARE, least)
                for level in levels[0]
            }
        shares = [[row["mixed_groups"] for row in run.metrics] for run in runs if run.metrics]
        result["mixed_groups"] = estimate([float(np.mean(share)) for share in shares], SHARE)
        for cost in ("rollouts", "tokens"):
            result[cost] = round(np.mean([run.spent(cost)[-1] for run in runs]))
            result[f"{cost}_to_target"] = cost_to_reach(runs, cost, goal)
        result["seconds"] = float(np.mean([run.spent("seconds")[-1] for run in runs]))
        for name, cost in (("times_fewer_rollouts", "rollouts"), ("times_sooner", "seconds")):
            result[name] = times_cheaper(runs, baseline, cost, target)
        for name in ("completion_length", "trained_tokens", "free_entropy"):
            logged = [values for run in runs if len(values := run.series(name)[1])]
            result[name] = estimate([float(values.mean()) for values in logged])
        return result

    return {
        "baseline": next(iter(arms)),
        "target": goal,
        "graded_reward": graded,
        "arms": {name: summary(runs) for name, runs in arms.items()},
    }


def _figure(
    name: str, runs: list[History], baseline: list[History], *, is_share: bool
) -> dict[str, Any]:
    """A figure may be missing: a run can have too few samples for pass@8, or no grade."""
    own, others = ({run.seed: run.evaluations[-1].get(name) for run in x} for x in (runs, baseline))
    pairs = [(x, others.get(seed)) for seed, x in own.items()]
    differences = [x - other for x, other in pairs if x is not None and other is not None]
    least = _resolution(runs[0], name)
    difference = estimate(differences, DIFFERENCE_OF_SHARES if is_share else ANY_NUMBER, least)
    found = verdict(difference) if differences and runs is not baseline else None
    known = [x for x in own.values() if x is not None]
    return {
        f"{name}_by_seed": list(own.values()),
        name: estimate(known, SHARE if is_share else ANY_NUMBER, least),
        f"{name}_difference": difference,
        f"{name}_pairs": len(differences),
        f"{name}_verdict": found,
        f"{name}_seeds_to_decide": (
            seeds_to_decide(differences, least) if found == "undecided" else None
        ),
    }


def _resolution(run: History, name: str) -> float:
    """How far one rollout's success can move a figure: k / (questions × samples) for pass@k."""
    rollouts = run.evaluated_rollouts
    return (8 if name == "pass@8" else 1) / rollouts if rollouts else NARROWEST
