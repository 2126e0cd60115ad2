"""The report's charts. Each draws on given axes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from adaroll_jax.study.run_log import ArmLogs, RunLog
from adaroll_jax.study.statistics import on_one_grid

POINTS = 40  # that a figure logged at each step is averaged down to
FINE_POINTS = 200  # the same for a diagnostic, whose sudden changes matter
SHARES = ("0", "up to 1/4", "to 1/2", "to 3/4", "under 1", "1")


def line_styles() -> Iterator[tuple[str, str]]:
    """A line and a colour for each arm in turn, in words that both matplotlib and CSS know."""
    colours = [str(colour) for colour in TABLEAU_COLORS.values()]
    return itertools.cycle(itertools.product(["solid", "dashed", "dotted"], colours))


def _styled(arms: ArmLogs) -> Iterator[tuple[list[RunLog], dict[str, Any]]]:
    for runs, (line, colour) in zip(arms.values(), line_styles(), strict=False):
        yield runs, {"color": colour, "linestyle": line}


def _averaged(values: np.ndarray, points: int) -> list[float]:
    """Means over stretches of one length, or the noise would seem to change along the line."""
    length = math.ceil(len(values) / points)
    return [values[start : start + length].mean() for start in range(0, len(values), length)]


def learning_curves(axes: Axes, arms: ArmLogs, cost: str, figure: str = "pass@1") -> None:
    """The band is one standard error over seeds."""
    for runs, style in _styled(arms):
        if evaluated := [run for run in runs if len(run.curve(cost, figure)[0])]:
            grid, curves = on_one_grid(evaluated, cost, figure)
            mean = curves.mean(axis=0)
            axes.plot(grid, mean, marker="o", markersize=3, markevery=[-1], **style)
            if len(curves) > 1:
                error = curves.std(axis=0, ddof=1) / np.sqrt(len(curves))
                axes.fill_between(
                    grid, mean - error, mean + error, color=style["color"], alpha=0.12, lw=0
                )
    label = {"rollouts": "rollouts generated", "seconds": "seconds, without compiling"}[cost]
    axes.set(xlabel=label, ylabel=f"held-out {figure}")
    if figure != "reward":  # a share
        axes.set_ylim(*np.clip(axes.get_ylim(), -0.01, 1.01))
    if cost == "rollouts":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def rewards(axes: Axes, arms: ArmLogs) -> None:
    """Nothing is drawn if the reward is only success, which pass@1 shows already."""
    if any(run.has_graded_reward for runs in arms.values() for run in runs):
        learning_curves(axes, arms, "rollouts", "reward")


def mixed_groups(axes: Axes, arms: ArmLogs) -> None:
    for runs, style in _styled(arms):
        if started := [run for run in runs if run.metrics]:
            steps = min(len(run.metrics) for run in started)
            spent = np.mean([x.spent("rollouts")[x.series("step")[0][:steps]] for x in started], 0)
            shares = np.mean([run.series("mixed_groups")[1][:steps] for run in started], axis=0)
            axes.plot(_averaged(spent, POINTS), _averaged(shares, POINTS), marker=".", **style)
    axes.set(xlabel="rollouts generated", ylabel="groups whose rewards differ", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def by_step(axes: Axes, arms: ArmLogs, name: str, unit: str, *, per_rollout: bool = False) -> None:
    """A line for each seed, since a mean would hide the one that went wrong."""
    for runs, style in _styled(arms):
        for run in runs:
            steps, values = run.series(name, per_rollout=per_rollout)
            if len(steps):
                points = (_averaged(x, FINE_POINTS) for x in (steps, values))
                marker = "." if len(steps) < 10 else None
                axes.plot(*points, lw=1.2, alpha=0.8, marker=marker, **style)
    axes.set(xlabel="step", ylabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if axes.dataLim.ymin >= 0:
        top = axes.dataLim.ymax if axes.dataLim.ymax > 0 else 1
        axes.set_ylim(-0.03 * top, 1.05 * top)  # or the frame would hide a line at 0


def beliefs(axes: Axes, run: RunLog) -> None:
    """A band for each tenth of the believed pass rate, stacked from the lowest."""
    if not (rows := [row for row in run.beliefs if sum(row["counts"])]):
        return
    steps, counts = [0, *(row["step"] for row in rows)], np.array([x["counts"] for x in rows])
    counts, unseen = np.vstack([counts[:1], counts]), [x["unseen"] for x in rows[:1] + rows]
    asked, colours = counts.sum(axis=1), matplotlib.colormaps["RdYlBu"].resampled(counts.shape[1])
    shares = (counts / asked[:, None]).T
    axes.stackplot(steps, shares, colors=colours(range(colours.N)), step="pre", lw=0)
    axes.plot(steps, asked / (asked + unseen), color="black", lw=1.5, ls="dashed")
    axes.set(xlabel="step", ylabel="share of the questions asked", xlim=(0, steps[-1]), ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.figure.colorbar(ScalarMappable(cmap=colours), ax=axes, label="believed pass rate")


def group_sizes(axes: Axes, arms: ArmLogs) -> None:
    """By the data's levels if every run logged them, and otherwise by the share of successes."""
    logs = [run.metrics for runs in arms.values() for run in runs]
    by_level, levels = all(any("levels" in row for row in rows) for rows in logs), set[int]()
    for runs, style in _styled(arms):
        sizes: dict[Any, list[int]] = {}
        shown = [run for run in runs if by_level or run.has_pass_rates]
        for row in (row for run in shown for row in run.metrics):
            shares = np.divide(row["successes"], row["group_sizes"])
            kinds = row.get("levels", []) if by_level else np.ceil(4 * shares) + (shares == 1)
            for kind, size in zip(kinds, row["group_sizes"], strict=False):
                sizes.setdefault(kind, []).append(size)
        sizes.pop(None, None)
        levels.update(sizes)
        axes.plot(sorted(sizes), [np.mean(sizes[x]) for x in sorted(sizes)], marker="o", **style)
    if by_level:
        axes.set(xlabel="level of difficulty", xticks=sorted(levels))
    else:
        axes.set(xlabel="the group's share of successes", xticks=range(6), xticklabels=SHARES)
    axes.set(ylabel="mean group size", ylim=(0, 1.1 * axes.get_ylim()[1]))
