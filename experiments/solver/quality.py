"""How near each method comes to its bound and to the optimum.

python -m experiments.solver.quality
"""

from functools import partial

from adaroll_solver import Beta, solve_policy
from adaroll_solver.bamdp.utilities import UTILITIES
from experiments.tables import print_table

PRIOR = Beta(0.36, 0.5)
SUMS = [name for name, utility in UTILITIES.items() if utility.combine == "sum"]
solve = partial(solve_policy, prior=PRIOR)


def against_the_bound(utility: str) -> list[str]:
    policies = (solve(size, 8 * size, utility=utility) for size in (16, 128, 1024))
    cells = [f"{policy.value / policy.upper_bound:.2%}" for policy in policies]
    blocks = solve(128, 1024, utility=utility, block_size=4)
    return cells + [f"{x / blocks.upper_bound:.1%}" for x in (blocks.value, blocks.uniform_value)]


def against_the_optimum(utility: str) -> list[str]:
    methods = "index" if utility in SUMS else "lowest_first", "exact"
    values = (
        [solve(b, 8 * b, utility=utility, method=x).value for x in methods] for b in (2, 3, 4)
    )
    return [f"{rule / best:.1%}" for rule, best in values]


def kept_in_waves(utility: str) -> list[str]:
    policy = solve(128, 1024, utility=utility)
    results = [policy.simulate(waves=waves) for waves in (None, 2, 4, 8)]
    whole, *gains = (result.value - result.uniform.value for result in results)
    return [f"{gain / whole:.0%}" for gain in gains]


if __name__ == "__main__":
    for cells, utilities, heading in (
        (against_the_bound, SUMS, ["B = 16", "B = 128", "B = 1,024", "Blocks of 4", "Uniform"]),
        (against_the_optimum, [*SUMS, "min_variance"], ["B = 2", "B = 3", "B = 4"]),
        (kept_in_waves, SUMS, ["2 waves", "4 waves", "8 waves"]),
    ):
        print_table(["Utility", *heading], ([f"`{x}`", *cells(x)] for x in utilities))
