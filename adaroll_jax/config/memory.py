"""How a run divides a device's memory between what learns and the engine's cache."""

import dataclasses

from adaroll_jax.config.config import Config
from adaroll_jax.grpo.learner import UPDATE_SHARE
from adaroll_jax.grpo.update import Update
from adaroll_jax.model.sharding import bytes_a_chip
from adaroll_jax.sampling.paged.sizes import MOST_SLOTS, WORKING_SHARE, Sizes
from adaroll_solver import Allocator


def wanted_for_cache(config: Config, sizes: Sizes, allocator: Allocator) -> int:
    """The bytes that sampling could use well, on a device that also learns."""
    network, most = sizes.network, MOST_SLOTS * sizes.replicas
    if config.mesh.sampling or not network.memory:
        return 0
    rows = sizes.with_slots(config.sampling.slots or most, allocator.max_in_flight).rows
    return rows * sizes.usual_bytes + network.decoding_bytes + int(WORKING_SHARE * network.memory)


def beside_learner(config: Config, sizes: Sizes, allocator: Allocator, update: Update) -> Sizes:
    """The engine's sizes, in the memory that the learner and any teacher leave it."""
    network, learner = sizes.network, update.descent.resident
    held = bytes_a_chip(learner) + update.teacher_bytes
    if config.mesh.sampling:  # under a lag, the next weights arrive before the last are dropped
        held = (1 + config.run.lag) * network.weight_bytes
    elif config.run.lag:  # two such copies, and the update's gradient and activations
        held += 3 * bytes_a_chip(learner.params) + int(UPDATE_SHARE * (network.memory or 0))
    sizes = dataclasses.replace(sizes, held=held)
    return sizes.with_slots(config.sampling.slots, allocator.max_in_flight)
