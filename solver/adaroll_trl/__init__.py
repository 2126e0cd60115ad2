"""AdaRoll's allocators inside TRL's `GRPOTrainer`."""

_INSTALL = (
    "adaroll_trl needs TRL 1.20 or a later 1.x, and torch. "
    'Install them with: pip install "trl>=1.20,<2" torch'
)

try:
    import torch  # noqa: F401
    import trl
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. {_INSTALL}", name=error.name) from None

# The trainer overrides private methods, whose behaviour differs in other versions.
if not (1, 20) <= tuple(map(int, trl.__version__.split(".")[:2])) < (2, 0):
    raise ImportError(f"TRL {trl.__version__} is installed. {_INSTALL}")

from adaroll_trl.trainer import AdaRollTrainer  # noqa: E402

__all__ = ["AdaRollTrainer"]
