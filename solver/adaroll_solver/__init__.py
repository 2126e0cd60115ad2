"""Decides which question gets the next rollout. Knows nothing of language models."""

from adaroll_solver.fitting import fit_prior
from adaroll_solver.policy import Policy, load_policy
from adaroll_solver.priors import Beta, Mixture
from adaroll_solver.simulation import Simulation
from adaroll_solver.solve import solve_policy
from adaroll_solver.utilities import Utility

__all__ = [
    "Beta",
    "Mixture",
    "Policy",
    "Simulation",
    "Utility",
    "fit_prior",
    "load_policy",
    "solve_policy",
]
