"""What a checkpoint holds."""

from typing import NamedTuple

from adaroll_jax.allocation.protocol import AllocatorState
from adaroll_jax.grpo.update import Learner


class State(NamedTuple):
    """All that a run carries forwards. Its data position and randomness follow from `step`."""

    step: int
    learner: Learner
    allocator: AllocatorState
