"""A comparison's figures: means over seeds with 95% intervals, and the cost of an accuracy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from adaroll_jax.study.comparable import why_incomparable
from adaroll_jax.study.run_log import ArmLogs, RunLog

Estimate = dict[str, float | None]  # mean, low and high; None where unknown or never reached
ANY_NUMBER, SHARE, DIFFERENCE_OF_SHARES = (-math.inf, math.inf), (0, 1), (-1, 1)
NARROWEST = 0.001  # the least half-width for a share, which tables print to three decimals
POWER = 0.8
MOST_SEEDS = 1000
RESAMPLES = 1000
CURVE_POINTS = 401
RATIOS = {
    "times_fewer_rollouts": "rollouts",
    "times_fewer_tokens": "tokens",
    "times_sooner": "seconds",
}


def estimate(
    values: Sequence[float], bounds: tuple[float, float] = ANY_NUMBER, least_spread: float = 0.0
) -> Estimate:
    """With Student's t interval, which takes two values or more.

    Args:
        values: one for each seed.
        bounds: the range of the true mean. Cutting the interval to it loses no coverage.
        least_spread: a floor for the standard deviation. A figure that counts rollouts can come
            out the same on a few seeds by chance, and that is no proof that it never varies.
    """
    if len(values) < 2:
        return {"mean": values[0] if values else None, "low": None, "high": None}
    error = _spread(values, least_spread) / math.sqrt(len(values))
    mean, half = float(np.mean(values)), float(error * stats.t.ppf(0.975, len(values) - 1))
    if bounds != ANY_NUMBER:
        half = max(half, NARROWEST)
    low, high = np.clip([mean - half, mean + half], *bounds).tolist()
    return {"mean": mean, "low": low, "high": high}


def verdict(difference: Estimate) -> str:
    """Is "better" or "worse" if the interval leaves out 0, and otherwise "undecided"."""
    if (difference["low"] or 0) > 0:
        return "better"
    return "worse" if (difference["high"] or 0) < 0 else "undecided"


def seeds_to_decide(differences: Sequence[float], least_spread: float) -> int | None:
    """The fewest seeds, more than these, at which a paired t test has 80% power.

    It takes their mean and spread for the true ones. None if there is only one difference, or
    if more than `MOST_SEEDS` would be needed.
    """
    if len(differences) < 2:
        return None
    effect = abs(np.mean(differences)) / _spread(differences, least_spread)
    seeds = np.arange(len(differences) + 1, MOST_SEEDS + 1)
    power = stats.nct.sf(stats.t.ppf(0.975, seeds - 1), seeds - 1, effect * np.sqrt(seeds))
    return next(iter(seeds[power >= POWER].tolist()), None)


def _spread(values: Sequence[float], least: float) -> float:
    return max(float(np.std(values, ddof=1)), least)


def on_one_grid(
    runs: Sequence[RunLog], cost: str, figure: str = "pass@1"
) -> tuple[np.ndarray, ...]:
    """Costs [points] up to the runs' mean total, and each run's figure there [runs, points]."""
    curves = [run.curve(cost, figure) for run in runs]
    grid = np.linspace(0, np.mean([spent[-1] for spent, _ in curves]), CURVE_POINTS)
    return grid, np.array([np.interp(grid, *curve) for curve in curves])


def cost_to_reach(
    runs: Sequence[RunLog], cost: str, target: float, figure: str = "pass@1"
) -> Estimate:
    """Where the mean curve first reaches `target`, with an interval from resampling the seeds."""
    costs = _first_reached(runs, cost, target, figure).round()
    low, high = _interval(costs, len(runs)).round()
    if low == high < np.inf:  # seeds that agree still only place it between two evaluations
        evaluated = runs[0].curve(cost, figure)[0]
        low = evaluated[evaluated < low].max(initial=0)
        high = min(evaluated[evaluated > high], default=np.inf)
    return _where_finite(int, mean=costs[0], low=low, high=high)


def times_cheaper(
    runs: Sequence[RunLog],
    baseline: Sequence[RunLog],
    cost: str,
    target: float | None,
    figure: str = "pass@1",
) -> Estimate:
    """The baseline's cost to reach `target` over that of `runs`, on the seeds that both have.

    The interval is from resampling the seeds in pairs. With no `target`, each resample has its own:
    the baseline's last figure. The ratio is 0 if only the baseline gets there, and None if the
    baseline never does, or starts there.
    """
    theirs = {run.seed: run for run in baseline}
    if not (runs := [run for run in runs if run.seed in theirs]):
        return estimate([])
    baseline = [theirs[run.seed] for run in runs]
    targets = _last_means(baseline, figure) if target is None else target
    needed = _first_reached(baseline, cost, targets, figure)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(needed > 0, needed / _first_reached(runs, cost, targets, figure), np.nan)
    low, high = _interval(np.where(np.isnan(ratios), 1, ratios), len(runs))  # NaN: neither is ahead
    return _where_finite(float, mean=ratios[0], low=low, high=high)


def _resamples(seeds: int) -> np.ndarray:
    """[1 + RESAMPLES, seeds]: the seeds as they are, and then drawn with replacement."""
    drawn = np.random.default_rng(0).integers(seeds, size=(RESAMPLES, seeds))
    return np.vstack([np.arange(seeds), drawn])


def _interval(resampled: np.ndarray, seeds: int) -> np.ndarray:
    """The resamples' middle 95%, widened about the estimate on a log scale. One seed gives none.

    Resamples spread √((n − 1)/n) times as far as new seeds would, and take that spread as known.
    Without Student's t in place of the normal, three seeds would cover the truth 3 times in 4.
    """
    if seeds < 2:
        return np.full(2, np.inf)
    middle, ends = resampled[0], np.sort(resampled[1:])[[RESAMPLES // 40, -RESAMPLES // 40]]
    widening = (
        math.sqrt(seeds / (seeds - 1)) * stats.t.ppf(0.975, seeds - 1) / stats.norm.ppf(0.975)
    )
    return middle * (ends / middle) ** widening if 0 < middle < np.inf else ends


def _where_finite(kind: type, **figures: float) -> Estimate:
    return {name: kind(x) if np.isfinite(x) else None for name, x in figures.items()}


def _last_means(runs: Sequence[RunLog], figure: str) -> np.ndarray:
    last = np.array([run.evaluations[-1].get(figure) or 0 for run in runs])
    return last[_resamples(len(runs))].mean(axis=1)


def _first_reached(
    runs: Sequence[RunLog], cost: str, target: float | np.ndarray, figure: str
) -> np.ndarray:
    """For each of `_resamples`, where its mean curve first reaches its target; inf if never."""
    grid, curves = on_one_grid(runs, cost, figure)
    means, least = curves[_resamples(len(runs))].mean(axis=1), np.subtract(target, 1e-9)
    reached = (least <= means.T).T
    # Seeds spend unequal totals, so the mean of their last figures belongs at the mean total.
    reached[:, -1] |= _last_means(runs, figure) >= least
    return np.where(reached.any(axis=1), grid[reached.argmax(axis=1)], np.inf)


def summarise(arms: ArmLogs, target: float | None = None) -> dict[str, Any]:
    """Each arm's last evaluation, and its difference from the first arm's on the same seeds.

    A figure that measures something else than the first arm's is not compared with it.
    """
    baseline = next(iter(arms.values()))
    alike = [baseline, *(x for x in arms.values() if not why_incomparable(x, baseline, "reward"))]
    has_pass_rates = all(run.has_pass_rates for runs in alike for run in runs)
    judged_by = "pass@1" if has_pass_rates else "reward"
    goal = float(_last_means(baseline, judged_by)[0]) if target is None else target
    graded = any(run.has_graded_reward for runs in arms.values() for run in runs)

    def summary(runs: list[RunLog]) -> dict[str, Any]:
        lasts = [run.evaluations[-1] for run in runs]
        result: dict[str, Any] = {"seeds": [run.seed for run in runs]}
        obstacle = None if runs is baseline else why_incomparable(runs, baseline, judged_by)
        result["incomparable"] = obstacle
        for name in ("pass@1", "pass@8", "reward"):
            result |= _figure(name, runs, baseline, is_share=name != "reward" or not graded)
        for name in ("pass@1", "pass@8"):
            levels = [last.get(f"{name}_by_level", {}) for last in lasts]
            least = _resolution(runs[0], name)
            result[f"{name}_by_level"] = {
                level: estimate([x[level] for x in levels if level in x], SHARE, least)
                for level in levels[0]
            }
        result["mixed_groups"] = estimate(_means_over_steps(runs, "mixed_groups"), SHARE)
        for cost in ("rollouts", "tokens"):
            result[cost] = round(np.mean([run.spent(cost)[-1] for run in runs]))
            needed = estimate([]) if obstacle else cost_to_reach(runs, cost, goal, judged_by)
            result[f"{cost}_to_target"] = needed
        result["seconds"] = float(np.mean([run.spent("seconds")[-1] for run in runs]))
        for name, cost in RATIOS.items():
            result[name] = times_cheaper(
                runs, [] if obstacle else baseline, cost, target, judged_by
            )
        for name in ("completion_length", "trained_tokens", "free_entropy"):
            result[name] = estimate(_means_over_steps(runs, name))
        return result

    return {
        "baseline": next(iter(arms)),
        "judged_by": judged_by,
        "target": goal,
        "graded_reward": graded,
        "arms": {name: summary(runs) for name, runs in arms.items()},
    }


def _figure(
    name: str, runs: list[RunLog], baseline: list[RunLog], *, is_share: bool
) -> dict[str, Any]:
    """A figure may be missing: a run can have too few samples for pass@8, or no grade."""
    if runs is not baseline and why_incomparable(runs, baseline, name):
        baseline = []
    own, others = ({run.seed: run.last(name) for run in x} for x in (runs, baseline))
    pairs = [(x, others.get(seed)) for seed, x in own.items()]
    differences = [x - other for x, other in pairs if x is not None and other is not None]
    least = _resolution(runs[0], name)
    difference = estimate(differences, DIFFERENCE_OF_SHARES if is_share else ANY_NUMBER, least)
    found = verdict(difference) if differences and runs is not baseline else None
    needed = seeds_to_decide(differences, least) if found == "undecided" else None
    known = [x for x in own.values() if x is not None]
    return {
        f"{name}_by_seed": list(own.values()),
        name: estimate(known, SHARE if is_share else ANY_NUMBER, least),
        f"{name}_difference": difference,
        f"{name}_pairs": len(differences),
        f"{name}_verdict": found,
        f"{name}_seeds_to_decide": needed,
    }


def _means_over_steps(runs: list[RunLog], name: str) -> list[float]:
    return [float(values.mean()) for run in runs if len(values := run.series(name)[1])]


def _resolution(run: RunLog, name: str) -> float:
    """How far one rollout's success can move a figure: k / (questions × samples) for pass@k."""
    rollouts = run.evaluated_rollouts
    return (8 if name == "pass@8" else 1) / rollouts if rollouts else NARROWEST
