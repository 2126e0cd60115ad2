"""Small random problems, as keyword arguments of `solve_policy`."""

from functools import cache

import numpy as np

from adaroll_jax import Beta, Mixture, Utility, solve_policy
from tests.solver.bamdp import brute_force
from tests.solver.bamdp.brute_force import UTILITIES

solved = cache(solve_policy)  # for the policies that several tests only read

CASES = range(len(UTILITIES) + 2)


def random_problem(case):
    """The cases take each named utility in turn, and a random table summed and as a minimum."""
    rng = np.random.default_rng(case)
    table = rng.normal(size=(20, 20))
    own = [Utility(lambda s, f: table[s, f], combine) for combine in ("sum", "min")]
    utilities = [*UTILITIES, *own]
    betas = [Beta(*np.exp(rng.uniform(-2, 2, size=2))) for _ in range(2)]
    batch_size, min_group = int(rng.integers(2, 5)), int(rng.integers(0, 3))
    budget = batch_size * min_group + int(rng.integers(2, 14 - 2 * batch_size))
    return {
        "batch_size": batch_size,
        "budget": budget,
        "utility": utilities[case % len(utilities)],
        "prior": betas[0] if rng.random() < 0.5 else Mixture(rng.random(2), betas),
        "min_group": min_group,
        "max_group": budget // batch_size + int(rng.integers(1, 5)),
    }


@cache
def optimum(case):
    return brute_force.optimum(**random_problem(case))


def priority_method(problem):
    utility = problem["utility"]
    is_minimum = (
        utility.startswith(("min", "all")) if isinstance(utility, str) else utility.combine == "min"
    )
    return "lowest_first" if is_minimum else "index"
