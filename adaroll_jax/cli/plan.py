"""Compile a config for TPUs or GPUs, without any, and say whether it fits in memory."""

import argparse
import json

from adaroll_jax.cli import options
from adaroll_jax.devices.targets import GIB, find_target

REMEDIES = {
    "prefill": "lower Allocation.batch_size or Data.max_prompt_tokens",
    "decode": "lower Sampling.slots or Sampling.max_new_tokens",
    "update": "lower Optimizer.micro_batch, keep Model.remat on, or raise Mesh.tensor",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a .gin file or a preset")
    add("--topology", metavar="NAME", required=True, help="such as v5e-16, h100, h100-8 or l4")
    options.add_gin_param(parser, "Sampling.slots = 128")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    target = find_target(arguments.topology)

    from adaroll_jax.config.gin_loader import load_config
    from adaroll_jax.devices.plan import plan

    found = plan(load_config(arguments.config, arguments.gin_param), target)
    if arguments.json:
        print(json.dumps(found))
        return

    mesh = " × ".join(f"{size} {axis}" for axis, size in found["mesh"].items())
    chips = f"{target.chips} chip" + "s" * (target.chips > 1)
    print(f"{target.name}: {chips} as {mesh}. GiB a chip, at the longest sequences:")
    labels = {"state": "weights and optimiser"} | {x: f"in {x}" for x in REMEDIES}
    for name, label in (labels | {"limit": "available"}).items():
        print(f"  {label:<22}{found[f'{name}_bytes'] / GIB:7.2f}")
    worst = max(REMEDIES, key=lambda phase: found[f"{phase}_bytes"])
    print(
        "It fits." if found["fits"] else f"It does not fit: take more chips, or {REMEDIES[worst]}."
    )
