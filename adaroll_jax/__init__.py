"""GRPO in JAX, with rollouts allocated by a Bayes-adaptive MDP.

__init__.pyi lists the public names. Each loads on first use, so that calling the solver imports
neither flax nor datasets.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
