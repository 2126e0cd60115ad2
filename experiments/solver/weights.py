"""The weight w(p) that a pass rate has in the expected gradient, w(p)·∇p, for each utility.

    python -m experiments.solver.weights docs/weights.png

Given its outcome, a rollout's expected score is ∇p/p for a success and −∇p/(1 − p) for a failure.
So w(p) = E[ω·(s·A⁺/p − f·A⁻/(1 − p))], where ω is a rollout's weight in the loss.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

from adaroll_solver import solve_policy
from adaroll_solver.bamdp.simulation import FinalGroups
from adaroll_solver.bamdp.utilities import PAPER_NAMES

B, G, WAVES = 32, 8, 4
RATES = np.array([0.01, 0.03, 0.06, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.94, 0.97, 0.99])


def weights(groups: FinalGroups, rates: np.ndarray, advantage: str, weighting: str) -> np.ndarray:
    """At each of RATES. A⁺ = (f/n)/scale and A⁻ = −(s/n)/scale."""
    s, f, n = groups.successes, groups.failures, groups.sizes
    scale = {"centered": 1, "grpo": np.sqrt(s * f / (n * (n - 1))), "maxrl": s / n}[advantage]
    each = s * f / n / np.maximum(scale, 1e-9) / (rates * (1 - rates))
    each /= n if weighting == "question" else G
    return np.array([each[rates == rate].mean() for rate in RATES])


def main() -> None:
    parser = argparse.ArgumentParser(description="Plots each pass rate's weight in the gradient.")
    parser.add_argument("out")
    out = parser.parse_args().out
    figure = Figure(figsize=(10, 6), layout="constrained")
    grid = figure.subplots(2, 3, sharex=True, sharey="col")
    for utility in ["mixed", *PAPER_NAMES.values(), "uniform"]:
        if utility != "uniform":
            result = solve_policy(B, B * G, utility=utility).simulate(RATES, 2000, WAVES)
        groups = result.uniform if utility == "uniform" else result
        style = {"color": "black", "linestyle": "--"} if utility == "uniform" else {}
        for row, weighting in zip(grid, ("question", "rollout"), strict=True):
            for axes, advantage in zip(row, ("grpo", "centered", "maxrl"), strict=True):
                curve = weights(groups, result.pass_rates, advantage, weighting)
                axes.plot(RATES, curve, label=utility, **style)
                axes.set_title(f"{advantage}, by {weighting}", fontsize=10)
    for axes in grid[0]:
        axes.set_ylim(0, None)
    for axes in grid[1]:
        axes.set_xlabel("pass rate p")
    figure.supylabel("w(p)", fontsize=10)
    figure.legend(
        handles=list(grid[0, 0].lines), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(out, dpi=90)


if __name__ == "__main__":
    main()
