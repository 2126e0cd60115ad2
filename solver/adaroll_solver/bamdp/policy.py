"""A solved allocation policy."""

import operator
import os
from collections.abc import Sequence, Sized
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from adaroll_solver.arguments import numbers, whole_number
from adaroll_solver.bamdp import expectation, lagrangian, lowest_first, simulation, storage
from adaroll_solver.bamdp.decision_rule import DecisionRule, running_successes
from adaroll_solver.bamdp.priorities import Priorities, PrioritiesByHistory, in_order
from adaroll_solver.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INDEX_OF = {"sum": lagrangian.index, "min": lowest_first.index}
SIMULATED_OUTCOMES = 4_000_000
MIN_BATCHES = 16


class Policy:
    """A solved rule that says which question gets the next rollout.

    Make one with `solve_policy` or `load_policy`, and not with the constructor.

    Attributes:
        batch_size: the number of questions, B.
        budget: the number of rollouts, N.
        min_group: the fewest rollouts that a question gets.
        max_group: the most rollouts that a question gets, M.
        block_size: the number of questions in each exactly solved block, or None without blocks.
        utility: the name of the utility that was maximised, or "custom".
        prior: the prior over pass rates that the policy was solved for. If questions have
            their own, `prior[j]` is question j's.
        method: "exact", "blocks", "index", "lowest_first", or "uniform" for equal groups.
        value: the expected utility under the prior, deciding one rollout at a time.
        value_error: the standard error of `value`. It is 0.0 unless `value` was simulated.
        upper_bound: no policy within the same limits has a higher expected utility.
        uniform_value: the expected utility of plain GRPO's equal groups.
        exact: whether the policy is proven optimal.
    """

    def __init__(
        self,
        rule: DecisionRule,
        upper_bound: float,
        *,
        method: str,
        exact: bool = False,
        value: float | None = None,
        value_error: float = 0.0,
    ) -> None:
        """Wraps a solver's tables. If `value` is not given, it is computed or simulated."""
        self._rule = rule
        self._problem = problem = rule.problem
        self.batch_size, self.budget = problem.batch_size, problem.budget
        self.min_group, self.max_group = problem.min_group, problem.max_group
        self.block_size = rule.blocks.block_size if rule.blocks else None
        self.utility, self.prior = problem.utility, problem.prior
        self.method, self.exact, self.upper_bound = method, exact, upper_bound
        self.uniform_value = expectation.uniform_value(problem)
        self.value, self.value_error = self._evaluate() if value is None else (value, value_error)

    def __repr__(self) -> str:
        method = f"blocks of {self.block_size}" if self.method == "blocks" else self.method
        error = f" ± {self.value_error:.2g} (simulated)" if self.value_error else ""
        return (
            f"Policy for {self.utility}: {self.budget} rollouts on {self.batch_size} questions, "
            f"groups of {self.min_group} to {self.max_group}\n"
            f"  prior        {self.prior}\n"
            f"  method       {method}{', proven optimal' if self.exact else ''}\n"
            f"  value        {self.value:.6g}{error}\n"
            f"  upper bound  {self.upper_bound:.6g}\n"
            f"  uniform      {self.uniform_value:.6g}"
        )

    @property
    def index(self) -> np.ndarray:
        """The table that ranks questions: `index[s, f]`, for s successes and f failures.

        Once every question has `min_group` rollouts, the highest index goes next. For a sum, it is
        the highest price, in utility for each rollout, at which sampling the question further
        pays. For a minimum, only its order matters. It is NaN where s + f reaches `max_group`.
        The shape is (M + 1, M + 1), or (B, M + 1, M + 1) with a prior for each question.
        """
        problem = self._problem
        tables = np.where(problem.size < self.max_group, self._rule.index, np.nan)
        if problem.shares_prior:
            return tables
        by_question = np.empty((self.batch_size, *problem.score.shape))
        for kind, table in zip(problem.kinds, tables, strict=True):
            by_question[kind.questions] = table
        return by_question

    def choose(
        self,
        successes: ArrayLike,
        failures: ArrayLike,
        pending: ArrayLike | None = None,
        count: int = 1,
        *,
        history: ArrayLike | None = None,
    ) -> np.ndarray:
        """Chooses the questions that get the next `count` rollouts.

        Questions with fewer than `min_group` rollouts come first. Ties go to the smaller group,
        and then to the earlier question.

        A batch of b < B questions, such as the last of an epoch, has a budget of floor(N·b/B). Even
        an exact policy decides it by the index or by lowest-first.

        Args:
            successes: how many rollouts of each of the B questions have succeeded.
            failures: how many rollouts of each question have failed.
            pending: how many rollouts of each question are in flight. By default none are.
            count: how many rollouts to choose.
            history: successes and failures from earlier batches, of shape (2, B). They may be
                fractions. They inform each question's pass rate, but do not count in the utility.
                With a history, even an exact policy decides by the index or by lowest-first.

        Returns:
            The question of each rollout, with repeats. It is short only if the budget runs out.
        """
        count = whole_number("count", count, 0)
        size = self._size_of_batch(failures)
        budget = self.budget * size // self.batch_size
        counts = partial(numbers, shape=(size,), at_most=self.max_group, whole=True)
        s, f = counts("successes", successes), counts("failures", failures)
        k = np.zeros_like(s) if pending is None else counts("pending", pending)
        sizes = s + f + k
        if sizes.max() > self.max_group or sizes.sum() > budget:
            raise InputError(
                f"successes + failures + pending must be at most max_group = {self.max_group} a "
                f"question and budget = {budget} in all, not {sizes.max()} and {sizes.sum()}"
            )
        count = min(count, budget - int(sizes.sum()))
        if not count:
            return np.zeros(0, np.int64)
        rule: DecisionRule | Priorities = self._rule
        if history is not None:
            rule = self._histories.after(numbers("history", history, shape=(2, size)))
        return in_order(rule.queue(s, f, k, depth=min(count, self.max_group)), count)

    def solve_histories(self) -> None:
        """Solves the table for every possible `history` now, so that `choose` never has to."""
        self._histories.solve_all()

    def replay(self, outcomes: Sequence[Sequence[float]] | np.ndarray) -> np.ndarray:
        """Returns the size that each group reaches when the policy runs on recorded outcomes.

        Args:
            outcomes: `outcomes[j][k]` is the 0 or 1 that question j's k-th rollout earns.

        Raises:
            ValueError: if the policy asks for a rollout whose outcome is not given.
        """
        if not isinstance(outcomes, Sized) or any(np.ndim(row) != 1 for row in outcomes):
            raise InputError("outcomes must hold a list of rewards for each question")
        if len(outcomes) != self.batch_size:
            raise InputError(f"outcomes must have {self.batch_size} rows, not {len(outcomes)}")
        rewards = np.full((self.batch_size, self.max_group), None)
        for row, given in zip(rewards, outcomes, strict=True):
            row[: len(given)] = np.asarray(given, object)[: self.max_group]
        (sizes,) = self._rule.play(running_successes(rewards == 1)[None])
        unusable = (rewards != 0) & (rewards != 1) & (np.arange(self.max_group) < sizes[:, None])
        if gaps := [f"outcomes[{j}][{row.argmax()}]" for j, row in enumerate(unusable) if any(row)]:
            raise InputError(
                f"outcomes must hold a 0 or 1 for each rollout that the policy asks for, up to "
                f"{self.max_group} a question. There is none at {', '.join(gaps[:5])}."
            )
        return sizes

    def simulate(
        self,
        pass_rates: ArrayLike | None = None,
        batches: int = 1000,
        waves: int | None = None,
        seed: int = 0,
    ) -> simulation.Simulation:
        """Simulates the policy, and plain GRPO on the same outcomes.

        Args:
            pass_rates: exactly B rates are taken as the batch's own, in order. Any other number
                is a pool that each batch is drawn from. By default, rates come from the prior.
            batches: how many batches to simulate.
            waves: spends the budget in this many equal parts, each chosen before any of its
                outcomes is known. By default the policy decides one rollout at a time.
            seed: the seed for the pass rates and the outcomes.
        """
        return simulation.simulate(self._rule, pass_rates, batches, waves, seed)

    def plot(
        self,
        pass_rates: ArrayLike | None = None,
        *,
        ax: "Axes | Sequence[Axes | None] | None" = None,
    ) -> "Figure":
        """Plots the counts at which a question stops being sampled, and group size by pass rate.

        Args:
            pass_rates: the pass rates to simulate, as in `simulate`.
            ax: where to draw, in place of a new figure. One matplotlib Axes gets the first panel.
                A pair gets both panels, and None in the pair leaves its panel out.

        Returns:
            The figure that was drawn on.
        """
        from adaroll_solver.bamdp.plotting import plot  # matplotlib is optional, and slow to import

        return plot(self._rule, pass_rates, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the policy to one file at exactly `path`, atomically. `load_policy` reads it."""
        storage.write(path, self._rule, {name: getattr(self, name) for name in storage.FIGURES})

    @cached_property
    def _histories(self) -> PrioritiesByHistory:
        if not self._problem.shares_prior:
            raise InputError(
                "history cannot be used with a prior for each question: add each question's "
                "earlier successes and failures to its alpha and beta"
            )
        return PrioritiesByHistory(self._problem, INDEX_OF[self._problem.combine])

    def _size_of_batch(self, counts: object) -> int:
        """B, unless there are fewer counts. Questions with their own priors must all be there."""
        size = operator.length_hint(counts)
        fewer = 0 < size < self.batch_size and self._problem.shares_prior
        return size if fewer else self.batch_size

    def _evaluate(self) -> tuple[float, float]:
        alike = self._problem.shares_prior and self._rule.blocks is None
        if self._problem.combine == "sum" and alike:
            value = expectation.index_value(self._problem, self._rule.priorities)
            if value is not None:
                return min(value, self.upper_bound), 0.0  # rounding can put it above the bound
        # A large batch's minimum is nearly always the lowest score, so a simulation can miss a
        # rare higher one. `unseen` is how much such a miss could add to the value.
        levels = lowest_first.levels_of(self._problem)
        batches = max(SIMULATED_OUTCOMES // (self.batch_size * self.max_group), MIN_BATCHES)
        batches = min(batches, simulation.MOST_GROUPS // self.batch_size)
        unseen, room = float(np.ptp(levels) / batches), self.upper_bound - float(levels[0])
        if self._problem.combine == "min" and room <= unseen / 1000:
            return float(levels[0]), room
        result = self.simulate(batches=batches)
        value = min(result.value, self.upper_bound)
        return value, result.value_error or min(self.upper_bound - value, unseen)


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Reads a policy that `Policy.save` wrote. Loading runs no code from the file.

    Raises:
        ValueError: if the file is damaged, is not a policy, or is from a newer release.
    """
    rule, figures = storage.read(path)
    return Policy(rule, **figures)
