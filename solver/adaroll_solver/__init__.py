"""Decides which question gets the next rollout. Knows nothing of language models."""

from adaroll_solver.advantage import advantages
from adaroll_solver.allocation.protocol import Allocator, Feedback, Outcomes
from adaroll_solver.allocation.tally import Tally
from adaroll_solver.allocation.training_set import TrainingSet
from adaroll_solver.bamdp.policy import Policy, load_policy
from adaroll_solver.bamdp.simulation import Simulation
from adaroll_solver.bamdp.solve import solve_policy
from adaroll_solver.bamdp.utilities import Utility
from adaroll_solver.curriculum import Curriculum, CurriculumBatch
from adaroll_solver.fitting import fit_prior
from adaroll_solver.priors import Beta, Mixture

__all__ = [
    "Allocator",
    "Beta",
    "Curriculum",
    "CurriculumBatch",
    "Feedback",
    "Mixture",
    "Outcomes",
    "Policy",
    "Simulation",
    "Tally",
    "TrainingSet",
    "Utility",
    "advantages",
    "fit_prior",
    "load_policy",
    "solve_policy",
]
