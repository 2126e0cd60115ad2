"""How near each method comes to its bound and to the optimum: tables of docs/measurements.md.

python experiments/solver_quality.py
"""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

from adaroll_jax import Beta, solve_policy
from adaroll_solver.bamdp import lagrangian
from adaroll_solver.bamdp.problem import make_problem
from adaroll_solver.bamdp.utilities import UTILITIES

PRIOR = Beta(0.36, 0.5)
SUMS = [name for name, utility in UTILITIES.items() if utility.combine == "sum"]


def table(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def against_the_bound(utility: str) -> list[str]:
    cells = []
    for size in (16, 128, 1024):
        policy = solve_policy(size, 8 * size, utility=utility, prior=PRIOR)
        problem = make_problem(
            size, 8 * size, utility=utility, prior=PRIOR, min_group=2, max_group=32
        )
        plain = lagrangian.bound(problem, lagrangian.index(problem), opening=0)
        cells.append(f"{policy.value / policy.upper_bound:.2%} ({policy.value / plain:.2%})")
    blocks = solve_policy(128, 1024, utility=utility, prior=PRIOR, block_size=4)
    return cells + [f"{x / blocks.upper_bound:.1%}" for x in (blocks.value, blocks.uniform_value)]


def kept_in_waves(utility: str) -> list[str]:
    policy = solve_policy(128, 1024, utility=utility, prior=PRIOR)
    results = [policy.simulate(waves=waves) for waves in (None, 2, 4, 8)]
    whole, *gains = (result.value - result.uniform.value for result in results)
    return [f"{gain / whole:.0%}" for gain in gains]


def against_the_optimum(utility: str) -> list[str]:
    method = "index" if utility in SUMS else "lowest_first"
    cells = []
    for size in (2, 3, 4):
        best, rule = (
            solve_policy(size, 8 * size, utility=utility, prior=PRIOR, method=how).value
            for how in ("exact", method)
        )
        cells.append(f"{rule / best:.1%}")
    return cells


def main() -> None:
    table(
        ["Utility", "B = 16", "B = 128", "B = 1,024", "Blocks of 4, B = 128", "Uniform, B = 128"],
        [[f"`{name}`", *against_the_bound(name)] for name in SUMS],
    )
    table(
        ["Utility", "B = 2", "B = 3", "B = 4"],
        [[f"`{name}`", *against_the_optimum(name)] for name in [*SUMS, "min_variance"]],
    )
    table(
        ["Utility", "2 waves", "4 waves", "8 waves"],
        [[f"`{name}`", *kept_in_waves(name)] for name in SUMS],
    )


if __name__ == "__main__":
    main()
