"""An allocation problem, checked and reduced to the two tables that a solver reads."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from adaroll_solver.arguments import whole_number
from adaroll_solver.bamdp.utilities import COMBINATIONS, PAPER_NAMES, Utility, find_utility
from adaroll_solver.errors import InputError
from adaroll_solver.priors import AnyPrior, Prior, QuestionPriors, read_prior, shared_prior

LARGEST_BATCH = 2**24
# The table of priorities has max_group³/6 entries: 90 MB at this size.
LARGEST_GROUP = 512
MOST_PRIORITIES = 2**28  # in the tables of all the questions' priors together: 1 GB


class Kind(NamedTuple):
    """The questions of a batch that have the same prior."""

    problem: "Problem"  # the whole problem, as if every question had this prior
    questions: np.ndarray


@dataclass(frozen=True, eq=False)
class Problem:
    """Spend `budget` rollouts on `batch_size` questions, `min_group` to `max_group` on each."""

    batch_size: int
    budget: int
    min_group: int
    max_group: int  # M
    utility: str  # its name, or "custom"
    combine: str
    score: np.ndarray  # [M + 1, M + 1], by (successes, failures)
    prior: Prior | QuestionPriors
    history: tuple[float, float] = (0, 0)  # outcomes that inform the chances and score nothing

    @property
    def shares_prior(self) -> bool:
        return isinstance(self.prior, Prior)

    @property
    def kinds(self) -> list[Kind]:
        if isinstance(self.prior, Prior):
            return [Kind(self, np.arange(self.batch_size))]
        by_prior = self.prior.questions_by_prior.items()
        return [Kind(replace(self, prior=prior), np.array(at)) for prior, at in by_prior]

    @property
    def index_shape(self) -> tuple[int, ...]:
        """[M + 1, M + 1] under a shared prior, or else [kinds, M + 1, M + 1]."""
        return self.score.shape if self.shares_prior else (len(self.kinds), *self.score.shape)

    @cached_property
    def chance(self) -> np.ndarray:
        """[M + 1, M + 1]: the probability that the next rollout succeeds, under a shared prior."""
        seen = np.indices(self.score.shape) + np.reshape(self.history, (2, 1, 1))
        return shared_prior(self.prior).success_chance(*seen)

    @cached_property
    def size(self) -> np.ndarray:
        """[M + 1, M + 1]: s + f."""
        return np.indices(self.score.shape).sum(axis=0)

    @cached_property
    def drift(self) -> np.ndarray:
        """[M + 1, M + 1]: the expected change in score from one more rollout, for s + f < M."""
        u, p = self.score[:-1, :-1], self.chance[:-1, :-1]
        return np.pad(p * (self.score[1:, :-1] - u) + (1 - p) * (self.score[:-1, 1:] - u), (0, 1))

    @property
    def spare(self) -> int:
        """The rollouts that are left once every question has had `min_group`."""
        return self.budget - self.batch_size * self.min_group

    @property
    def leaves_no_choice(self) -> bool:
        """Whether the limits alone fix every group's size."""
        return self.budget in (self.batch_size * self.min_group, self.batch_size * self.max_group)

    def even_sizes(self) -> np.ndarray:
        """[B]: plain GRPO's groups, as equal as the budget divides."""
        size, larger_groups = divmod(self.budget, self.batch_size)
        return size + (np.arange(self.batch_size) < larger_groups)

    def worth(self, successes: np.ndarray, failures: np.ndarray) -> np.ndarray:
        """The utility of batches that end in these counts [..., B]."""
        return COMBINATIONS[self.combine].reduce(self.score[successes, failures], axis=-1)


def make_problem(
    batch_size: int,
    budget: int,
    *,
    utility: str | Utility,
    prior: AnyPrior,
    min_group: int,
    max_group: int | None,
) -> Problem:
    """Checks the arguments of `solve_policy`, and tabulates its utility and prior."""
    batch_size = whole_number("batch_size", batch_size, 1, LARGEST_BATCH)
    budget = whole_number("budget", budget, 1)
    min_group = whole_number("min_group", min_group, 0)
    if max_group is None:
        max_group = 4 * -(-budget // batch_size)
    max_group = whole_number("max_group", max_group, 1)
    if budget < batch_size * min_group:
        raise InputError(
            f"a budget of {budget} cannot give {batch_size} questions min_group = {min_group} "
            f"rollouts each: raise the budget to {batch_size * min_group}, or lower min_group"
        )
    if budget > batch_size * max_group:
        raise InputError(
            f"a budget of {budget} cannot be spent on {batch_size} questions with max_group = "
            f"{max_group}: lower the budget to {batch_size * max_group}, or raise max_group"
        )
    max_group = min(max_group, budget - (batch_size - 1) * min_group)
    if max_group > LARGEST_GROUP:
        raise InputError(
            f"max_group must be at most {LARGEST_GROUP}, not {max_group} "
            "(its default is 4 times the mean group size)"
        )
    prior = read_prior(prior, batch_size)
    if isinstance(prior, QuestionPriors):
        distinct, most = len(prior.questions_by_prior), 6 * MOST_PRIORITIES // max_group**3
        if distinct > most:
            raise InputError(
                f"prior lists {distinct:,} distinct priors, and each needs a table. At max_group = "
                f"{max_group} there is room for {most:,}: round the priors, or lower max_group"
            )
    found = find_utility(utility)
    name = PAPER_NAMES.get(utility, utility) if isinstance(utility, str) else "custom"
    score = found.table(max_group)
    return Problem(batch_size, budget, min_group, max_group, name, found.combine, score, prior)
