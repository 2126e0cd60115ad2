"""The study's tables and figure, from results/."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from adaroll_jax.study.statistics import RESAMPLES, estimate
from experiments.curriculum.results import read_results

Arm = dict[str, Any]
COSTS = ("rollouts", "tokens", "seconds")
PLOTTED = {"tiny": "tiny", "arithmetic": "SmolLM2, arithmetic", "recurring": "SmolLM2, recurring"}
COLOURS = {
    "curriculum": "C3",
    "uniform-8": "C0",
    "uniform-4": "C9",
    "uniform-2": "C2",
    "spo": "C1",
    "mopps": "C4",
}


def of_seeds(arm: Arm, name: str, seeds: Any) -> np.ndarray:
    return np.array([arm["seeds"][seed][name] for seed in seeds])


def spent(arm: Arm, cost: str, budget: int, seeds: Any) -> np.ndarray:
    """By each evaluation. Seconds take the mean timed step up to there."""
    steps = np.array(arm["steps"])
    if cost == "tokens":
        return of_seeds(arm, "tokens", seeds).mean(axis=0)
    if cost == "rollouts":
        return steps * budget
    timed = np.maximum(np.searchsorted(arm["timed_steps"], steps, side="right"), 1)
    return steps * np.cumsum(arm["seconds"])[timed - 1] / timed


def first_reached(costs: np.ndarray, curve: np.ndarray, target: float) -> float:
    """Interpolated between evaluations; infinite if never."""
    above = np.flatnonzero(curve[1:] >= target - 1e-9) + 1
    if not len(above):
        return np.inf
    span = slice(above[0] - 1, above[0] + 1)
    return float(np.interp(target, curve[span], costs[span]))


def saving(other: Arm, ours: Arm, cost: str, budget: int, seeds: Any) -> float:
    """What `other` spends to first reach its own last pass@1, over what `ours` spends."""
    curves = [of_seeds(arm, "pass@1", seeds).mean(axis=0) for arm in (other, ours)]
    theirs, own = (
        first_reached(spent(arm, cost, budget, seeds), curve, curves[0][-1])
        for arm, curve in zip((other, ours), curves, strict=True)
    )
    return theirs / own


def table(task: str) -> list[list[str]]:
    """Each arm beside the curriculum, on the seeds that both have."""
    results = read_results(task)
    ours, budget = results["arms"]["curriculum"], results["budget"]
    rows = [
        ["Arm", "Rate", "Seeds", "pass@1", "Its lead", "pass@8", "Its lead", *COSTS, "s a step"]
    ]
    for name, arm in results["arms"].items():
        seeds, cells = list(arm["seeds"]), []
        for figure in ("pass@1", "pass@8"):
            theirs, own = (
                of_seeds(x, figure, seeds).reshape(len(seeds), -1)[:, -1] for x in (arm, ours)
            )
            cells += [_plus_minus(theirs), _plus_minus(own - theirs, "+") * (arm is not ours)]
        for cost in COSTS:
            known = arm is not ours and (cost != "seconds" or "seconds" in arm)
            cells.append(_saving_with_interval(arm, ours, cost, budget, seeds) if known else "")
        step = f"{np.mean(arm['seconds']):.3g}" if "seconds" in arm else ""
        rows.append([name, f"{arm['rate']:g}", str(len(seeds)), *cells, step])
    return rows


def _saving_with_interval(other: Arm, ours: Arm, cost: str, budget: int, seeds: list[str]) -> str:
    """0 if never reached. The 95% interval is from resampling the seeds, in pairs."""
    text = f"{saving(other, ours, cost, budget, seeds):.2f}"
    if len(seeds) < 2:
        return text
    picks = np.random.default_rng(0).choice(seeds, (RESAMPLES, len(seeds)))
    low, high = np.quantile([saving(other, ours, cost, budget, x) for x in picks], [0.025, 0.975])
    return f"{text} ({low:.1f} to {high:.1f})"


def _plus_minus(values: np.ndarray, sign: str = "") -> str:
    found: Any = estimate(values.tolist())
    half = "" if found["high"] is None else f" ± {found['high'] - found['mean']:.3f}"
    return f"{found['mean']:{sign}.3f}{half}"


def draw(picture: Path) -> None:
    """A row for each task and a column for each cost. Bands are one standard error."""
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    grid, legend = figure.subplots(len(PLOTTED), len(COSTS), sharey="row"), {}
    for (task, title), row in zip(PLOTTED.items(), grid, strict=True):
        results = read_results(task)
        row[0].set_ylabel(f"{title}\nheld-out pass@1")
        for cost, axes in zip(COSTS, row, strict=True):
            for name in (name for name in COLOURS if name in results["arms"]):
                arm = results["arms"][name]
                costs = spent(arm, cost, results["budget"], arm["seeds"])
                curves = of_seeds(arm, "pass@1", arm["seeds"])
                mean = curves.mean(axis=0)
                (legend[name],) = axes.plot(costs, mean, color=COLOURS[name], label=name)
                if len(curves) > 1:
                    error = curves.std(axis=0, ddof=1) / np.sqrt(len(curves))
                    axes.fill_between(
                        costs, mean - error, mean + error, color=COLOURS[name], alpha=0.1, lw=0
                    )
            axes.set_xlabel("tokens generated" if cost == "tokens" else cost)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.25)
    figure.legend(handles=list(legend.values()), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(picture, dpi=90)
