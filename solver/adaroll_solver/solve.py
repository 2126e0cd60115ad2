"""The solver's entry point."""

from adaroll_solver.lagrangian import relax
from adaroll_solver.policy import Policy
from adaroll_solver.priors import Beta
from adaroll_solver.problem import make_problem
from adaroll_solver.utilities import Utility

DEFAULT_PRIOR = Beta(0.5, 0.5)


def solve_policy(
    batch_size: int,
    budget: int,
    *,
    utility: str | Utility = "mixed",
    prior: Beta = DEFAULT_PRIOR,
    min_group: int = 2,
    max_group: int | None = None,
) -> Policy:
    """Solves how to spend `budget` rollouts on `batch_size` questions as their rewards arrive.

    Args:
        batch_size: the number of questions, B.
        budget: the number of rollouts, N. All of them are spent.
        utility: what to maximise: "mixed", "solved", "sum_variance", "sum_advantage",
            "sum_advantage_std", the paper's "U3", "U5" or "U6", or a `Utility`.
        prior: the belief about a question's pass rate before its first rollout.
        min_group: the fewest rollouts that a question gets.
        max_group: the most; by default 4·ceil(N/B), and never more than the budget allows.

    Raises:
        ValueError: naming the argument that is wrong, and what would be accepted.
    """
    problem = make_problem(
        batch_size, budget, utility=utility, prior=prior, min_group=min_group, max_group=max_group
    )
    return Policy(problem, *relax(problem))
