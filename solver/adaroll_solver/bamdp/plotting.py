"""A picture of what a policy does."""

import io
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. To plot, run: pip install matplotlib") from None

from adaroll_solver.bamdp.decision_rule import DecisionRule
from adaroll_solver.bamdp.problem import Problem
from adaroll_solver.bamdp.simulation import draw_outcomes, draw_rates
from adaroll_solver.errors import InputError

PLOTTED_OUTCOMES = 2_000_000
RATE_BINS = 20


class _InlineFigure(Figure):
    """Shows itself in a notebook, which a plain Figure does only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def plot(rule: DecisionRule, pass_rates: ArrayLike | None, ax: Any = None) -> Figure:
    """Both panels are simulated: whether a question goes on also depends on the rest of a batch."""
    problem, rng = rule.problem, np.random.default_rng(0)
    lattice, groups = _new_panels(problem) if ax is None else _given_panels(ax)
    batches = max(PLOTTED_OUTCOMES // (problem.batch_size * problem.max_group), 1)
    rates = draw_rates(problem, pass_rates, batches, rng)
    reached, left = np.zeros((2, *problem.score.shape))
    n, all_sizes = np.arange(problem.max_group + 1), []
    for successes in draw_outcomes(problem, rates, rng):
        all_sizes.append(sizes := rule.play(successes))
        for visits, on_path in ((reached, n <= sizes[..., None]), (left, n < sizes[..., None])):
            np.add.at(visits, (successes[on_path], (n - successes)[on_path]), 1)

    if lattice:
        _draw_lattice(lattice, left / np.ma.masked_equal(reached, 0))
    if groups:
        _draw_sizes(groups, problem, rates.ravel(), np.concatenate(all_sizes).ravel())
    return (lattice or groups).figure.figure  # past a subfigure, if the Axes is in one


def _new_panels(problem: Problem) -> Any:
    figure = _InlineFigure(figsize=(10.5, 4.4), layout="constrained")
    figure.suptitle(
        f"{problem.utility}: {problem.budget:,} rollouts for {problem.batch_size:,} questions, "
        f"prior {problem.prior}",
        wrap=True,
    )
    return figure.subplots(1, 2)


def _given_panels(ax: Any) -> Any:
    panels = list(ax) if np.iterable(ax) else [ax, None]
    if len(panels) != 2 or not all(isinstance(x, Axes | None) for x in panels) or not any(panels):
        raise InputError(f"ax must be a matplotlib Axes, or a pair of them, not {ax!r:.100}")
    return panels


def _draw_lattice(axes: Axes, goes_on: np.ndarray) -> None:
    image = axes.imshow(goes_on, origin="lower", cmap="viridis", vmin=0, vmax=1)
    scale = axes.figure.colorbar(image, label="share of the questions that reach the state")
    scale.set_ticks([0, 0.5, 1], labels=["all stop", "half", "all go on"])
    axes.set(title="Where a question goes on", xlabel="failures", ylabel="successes")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_sizes(axes: Axes, problem: Problem, rates: np.ndarray, sizes: np.ndarray) -> None:
    bins = np.minimum(rates * RATE_BINS, RATE_BINS - 1).astype(int)
    members = [bins == number for number in np.unique(bins)]
    middles = [rates[at].mean() for at in members]
    low, high = np.array([np.quantile(sizes[at], [0.1, 0.9]) for at in members]).T
    axes.plot(middles, [sizes[at].mean() for at in members], marker=".", label="mean")
    axes.fill_between(middles, low, high, alpha=0.2, label="middle 80%")
    axes.axhline(problem.budget / problem.batch_size, color="grey", linestyle="--", label="uniform")
    axes.set(title="Group size by pass rate", xlabel="pass rate", ylabel="rollouts")
    axes.set(xlim=(0, 1), ylim=(0, None))
    axes.legend()
