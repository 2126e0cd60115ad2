"""Decides which question gets the next rollout. Knows nothing of language models."""

from adaroll_solver.policy import Policy
from adaroll_solver.priors import Beta
from adaroll_solver.solve import solve_policy
from adaroll_solver.utilities import Utility

__all__ = ["Beta", "Policy", "Utility", "solve_policy"]
