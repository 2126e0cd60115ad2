"""An arm is a few settings in arms/, laid over a preset."""

import dataclasses
from pathlib import Path

from adaroll_jax import Config
from adaroll_jax.config.gin_loader import load_config, override_config

ARMS = Path(__file__).parent / "arms"
ADAROLL = "Allocation.strategy = 'adaroll'"
# On `tiny`: a shorter run, and one wave for the allocators that need no more.
TINY = [
    "Run.steps = 200",
    "Run.eval_every = 50",
    "Run.checkpoint_every = 0",
    "Sampling.slots = 256",
]


def arm_config(preset: str, arm: str, *changes: str) -> Config:
    """`arm` may join several files with "+". All but uniform-2x generate the preset's rollouts."""
    base = load_config(preset, [ADAROLL, *TINY * (preset == "tiny"), *changes])
    layers = [(ARMS / f"{name}.gin").read_text() for name in arm.split("+")]
    config = override_config(base, layers)
    if config.allocation.strategy not in ("reinforce_ada", "dynamic_sampling"):
        return config
    run = dataclasses.replace(
        config.run,
        rollouts=base.run.steps * base.allocation.budget,
        eval_every=max(base.run.eval_every * 2 // 3, 1),  # its steps are larger
    )
    return dataclasses.replace(config, run=run)
