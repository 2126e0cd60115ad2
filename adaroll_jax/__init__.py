"""GRPO in JAX, with rollouts allocated by a Bayes-adaptive MDP.

Names load on first use, so that calling the solver imports neither flax nor datasets.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adaroll_jax.base.errors import InputError as InputError
    from adaroll_jax.base.reuse import Reuse as Reuse
    from adaroll_jax.config.allocation import Allocation as Allocation
    from adaroll_jax.config.config import Config as Config
    from adaroll_jax.config.gin_loader import load_config as load_config
    from adaroll_jax.config.settings import Run as Run
    from adaroll_jax.config.settings import WarmStart as WarmStart
    from adaroll_jax.data.settings import Data as Data
    from adaroll_jax.grpo.advantage import advantages as advantages
    from adaroll_jax.grpo.groups import Groups as Groups
    from adaroll_jax.grpo.objective import Rule as Rule
    from adaroll_jax.grpo.settings import Objective as Objective
    from adaroll_jax.grpo.settings import Optimizer as Optimizer
    from adaroll_jax.inference.language_model import LanguageModel as LanguageModel
    from adaroll_jax.inference.language_model import evaluate as evaluate
    from adaroll_jax.inference.language_model import generate as generate
    from adaroll_jax.inference.language_model import load_model as load_model
    from adaroll_jax.model.settings import Mesh as Mesh
    from adaroll_jax.model.settings import Model as Model
    from adaroll_jax.rewards.maths import grade as grade
    from adaroll_jax.runs.export import export as export
    from adaroll_jax.sampling.settings import Sampling as Sampling
    from adaroll_jax.study.compare import Comparison as Comparison
    from adaroll_jax.study.compare import compare as compare
    from adaroll_jax.training.callbacks import Callback as Callback
    from adaroll_jax.training.callbacks import Step as Step
    from adaroll_jax.training.result import Result as Result
    from adaroll_jax.training.start import train as train
    from adaroll_solver import Allocator as Allocator
    from adaroll_solver import Beta as Beta
    from adaroll_solver import Curriculum as Curriculum
    from adaroll_solver import Feedback as Feedback
    from adaroll_solver import Mixture as Mixture
    from adaroll_solver import Outcomes as Outcomes
    from adaroll_solver import Policy as Policy
    from adaroll_solver import Simulation as Simulation
    from adaroll_solver import Tally as Tally
    from adaroll_solver import TrainingSet as TrainingSet
    from adaroll_solver import Utility as Utility
    from adaroll_solver import fit_prior as fit_prior
    from adaroll_solver import load_policy as load_policy
    from adaroll_solver import solve_policy as solve_policy

_EXPORTS = {
    "adaroll_jax.config.allocation": ["Allocation"],
    "adaroll_jax.base.errors": ["InputError"],
    "adaroll_jax.grpo.advantage": ["advantages"],
    "adaroll_jax.grpo.groups": ["Groups"],
    "adaroll_jax.grpo.objective": ["Rule"],
    "adaroll_jax.grpo.settings": ["Objective", "Optimizer"],
    "adaroll_jax.model.settings": ["Mesh", "Model"],
    "adaroll_jax.sampling.settings": ["Sampling"],
    "adaroll_jax.rewards.maths": ["grade"],
    "adaroll_jax.data.settings": ["Data"],
    "adaroll_jax.config.config": ["Config"],
    "adaroll_jax.runs.export": ["export"],
    "adaroll_jax.training.start": ["train"],
    "adaroll_jax.config.settings": ["Run", "WarmStart"],
    "adaroll_jax.config.gin_loader": ["load_config"],
    "adaroll_jax.inference.language_model": [
        "LanguageModel",
        "evaluate",
        "generate",
        "load_model",
    ],
    "adaroll_jax.base.reuse": ["Reuse"],
    "adaroll_jax.study.compare": ["Comparison", "compare"],
    "adaroll_jax.training.callbacks": ["Callback", "Step"],
    "adaroll_jax.training.result": ["Result"],
    "adaroll_solver": [
        "Allocator",
        "Beta",
        "Curriculum",
        "Feedback",
        "Mixture",
        "Outcomes",
        "Policy",
        "Simulation",
        "Tally",
        "TrainingSet",
        "Utility",
        "fit_prior",
        "load_policy",
        "solve_policy",
    ],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
