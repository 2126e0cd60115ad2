"""An allocation problem, checked and reduced to the two tables that a solver reads."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np

from adaroll_solver.priors import Beta
from adaroll_solver.utilities import Utility, find_utility

# The table of priorities has max_group³/3 entries: 180 MB at this size.
LARGEST_GROUP = 512


@dataclass(frozen=True, eq=False)
class Problem:
    """Spend `budget` rollouts on `batch_size` questions, `min_group` to `max_group` on each."""

    batch_size: int
    budget: int
    min_group: int
    max_group: int
    score: np.ndarray  # [M + 1, M + 1], by (successes, failures); M = max_group
    chance: np.ndarray  # [M + 1, M + 1], that the next rollout succeeds

    @property
    def leaves_no_choice(self) -> bool:
        """Whether the limits alone fix every group's size."""
        return self.budget in (self.batch_size * self.min_group, self.batch_size * self.max_group)


def whole_number(name: str, value: object, at_least: int) -> int:
    """`value` as an int, or a ValueError that names the argument."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
        raise ValueError(f"{name} must be a whole number, {at_least} or more, not {value!r}")
    return int(value)


def make_problem(
    batch_size: int,
    budget: int,
    *,
    utility: str | Utility,
    prior: Beta,
    min_group: int,
    max_group: int | None,
) -> Problem:
    """Checks the arguments of `solve_policy`, and tabulates its utility and prior."""
    batch_size = whole_number("batch_size", batch_size, 1)
    budget = whole_number("budget", budget, 1)
    min_group = whole_number("min_group", min_group, 0)
    if max_group is None:
        max_group = 4 * -(-budget // batch_size)
    max_group = whole_number("max_group", max_group, 1)
    if budget < batch_size * min_group:
        raise ValueError(
            f"a budget of {budget} cannot give {batch_size} questions min_group = {min_group} "
            f"rollouts each: raise the budget to {batch_size * min_group}, or lower min_group"
        )
    if budget > batch_size * max_group:
        raise ValueError(
            f"a budget of {budget} cannot be spent on {batch_size} questions with max_group = "
            f"{max_group}: lower the budget to {batch_size * max_group}, or raise max_group"
        )
    max_group = min(max_group, budget - (batch_size - 1) * min_group)
    if max_group > LARGEST_GROUP:
        raise ValueError(
            f"max_group must be at most {LARGEST_GROUP}, not {max_group} "
            "(its default is 4 times the mean group size)"
        )
    if not isinstance(prior, Beta):
        raise ValueError(f"prior must be a Beta(alpha, beta), not {prior!r}")
    score = find_utility(utility).table(max_group)
    chance = prior.success_chance(*np.indices(score.shape))
    return Problem(batch_size, budget, min_group, max_group, score, chance)
