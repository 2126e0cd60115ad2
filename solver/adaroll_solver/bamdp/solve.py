"""The solver's entry point, and its choice of method."""

import numpy as np

from adaroll_solver.arguments import whole_number
from adaroll_solver.bamdp import bellman, expectation, joint_states, lagrangian, lowest_first
from adaroll_solver.bamdp.blocks import Blocks, cut
from adaroll_solver.bamdp.decision_rule import DecisionRule
from adaroll_solver.bamdp.policy import INDEX_OF, Policy
from adaroll_solver.bamdp.problem import Problem, make_problem
from adaroll_solver.bamdp.utilities import Utility
from adaroll_solver.errors import InputError, check_name
from adaroll_solver.priors import AnyPrior, Beta

DEFAULT_PRIOR = Beta(0.5, 0.5)
QUICK_WORK = joint_states.MOST_WORK // 10  # "auto" solves exactly up to this: a few seconds
METHOD_AT_ANY_SIZE = {"sum": "index", "min": "lowest_first"}


def solve_policy(
    batch_size: int,
    budget: int,
    *,
    utility: str | Utility = "mixed",
    prior: AnyPrior = DEFAULT_PRIOR,
    min_group: int = 2,
    max_group: int | None = None,
    block_size: int | None = None,
    method: str = "auto",
) -> Policy:
    """Solves how to spend `budget` rollouts on `batch_size` questions as their rewards arrive.

    Args:
        batch_size: the number of questions, B.
        budget: the number of rollouts, N. All of them are spent.
        utility: what to maximise. A sum: "mixed", "solved", "sum_variance", "sum_advantage" or
            "sum_advantage_std". A minimum: "all_solved", "min_variance", "min_advantage" or
            "min_advantage_std". Or the paper's "U1" to "U6", or a `Utility`.
        prior: the belief about a question's pass rate: a `Beta`, a pair (alpha, beta) or a
            `Mixture`. `fit_prior` makes one from data. A list of B of them, or an array of shape
            (B, 2), gives each question its own.
        min_group: the fewest rollouts that a question gets.
        max_group: the most rollouts that a question gets. The default is 4·ceil(N/B), and it is
            lowered to what the budget allows.
        block_size: solves blocks of this many questions exactly, each with its even share of the
            budget. B asks for the exact solution of the whole batch.
        method: "auto" picks by cost. "exact", "index" (for sums) or "lowest_first" (for minima)
            asks for that one. `policy.method` says what was used.

    Returns:
        The policy, with its expected utility and an upper bound on that of any other.

    Raises:
        ValueError: naming the argument that is wrong, and what would be accepted. An exact
            solution that is too large is refused at once, with its size.
    """
    problem = make_problem(
        batch_size, budget, utility=utility, prior=prior, min_group=min_group, max_group=max_group
    )
    at_any_size = METHOD_AT_ANY_SIZE[problem.combine]
    check_name(f"method for a {problem.combine} utility", method, ["auto", "exact", at_any_size])
    if block_size is not None:
        block_size = whole_number("block_size", block_size, 1, problem.batch_size)
        if method == at_any_size:
            raise InputError(f"block_size asks for exact blocks, so method cannot be {method!r}")
    if not problem.shares_prior and (block_size or method == "exact"):
        raise InputError(
            "the exact solver needs one prior for all questions: with a prior for each, leave "
            "out block_size and method"
        )

    if problem.leaves_no_choice:
        return _uniform(problem, upper_bound=None)
    if block_size is None and (method == "exact" or (method == "auto" and _exact_pays(problem))):
        block_size = problem.batch_size
    policy = _by_priority(problem) if block_size is None else _in_blocks(problem, block_size)
    # A rule that is not proven optimal can lose to equal groups, on a small or unusual problem.
    loss = policy.uniform_value - policy.value - 3 * policy.value_error
    if not policy.exact and loss > 0:
        return _uniform(problem, policy.upper_bound)
    return policy


def _exact_pays(problem: Problem) -> bool:
    if problem.combine == "min" and lowest_first.never_falls(problem):
        return False  # lowest-first is optimal too, and costs nothing
    return problem.shares_prior and joint_states.work(problem) <= QUICK_WORK


def _uniform(problem: Problem, upper_bound: float | None) -> Policy:
    """The policy of equal groups: with equal priorities, the smallest group is always next.

    `upper_bound` is None when the limits allow no other policy, which makes this one optimal.
    """
    value = expectation.uniform_value(problem)
    rule = DecisionRule(problem, np.zeros(problem.index_shape))
    bound = value if upper_bound is None else max(upper_bound, value)
    return Policy(rule, bound, method="uniform", exact=upper_bound is None, value=value)


def _by_priority(problem: Problem) -> Policy:
    tables = [INDEX_OF[problem.combine](kind.problem) for kind in problem.kinds]
    rule = DecisionRule(problem, np.reshape(tables, problem.index_shape))
    if problem.combine == "sum":
        return Policy(rule, lagrangian.bound(problem, rule.index), method="index")
    bound, optimal = lowest_first.bound(problem), lowest_first.never_falls(problem)
    skips_levels = len(lowest_first.levels_of(problem)) > expectation.affordable_thresholds(problem)
    value = bound if optimal and not skips_levels else None
    return Policy(rule, bound, method="lowest_first", exact=optimal, value=value)


def _in_blocks(problem: Problem, block_size: int) -> Policy:
    runs = cut(problem, block_size)
    index = INDEX_OF[problem.combine](problem)
    if all(run.block.leaves_no_choice for run in runs):
        return _uniform(problem, _bound(problem, index))
    solutions = [bellman.solve(run.block) for run in runs]
    rule = DecisionRule(problem, index, Blocks(problem, block_size, [x.best for x in solutions]))
    if block_size == problem.batch_size:
        best = solutions[0].value
        return Policy(rule, best, method="exact", exact=True, value=best)
    value = None  # the least of the blocks' minima has to be simulated
    if problem.combine == "sum":
        value = sum(run.repeats * x.value for run, x in zip(runs, solutions, strict=True))
    return Policy(rule, _bound(problem, index), method="blocks", value=value)


def _bound(problem: Problem, index: np.ndarray) -> float:
    if problem.combine == "sum":
        return lagrangian.bound(problem, index)
    return lowest_first.bound(problem)
