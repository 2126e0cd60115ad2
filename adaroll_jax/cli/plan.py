"""Compile a config for TPUs or GPUs, without any, and say whether it fits and its likely speed."""

import argparse
import json
from typing import Any

from adaroll_jax.cli import options
from adaroll_jax.devices.targets import GIB, find_target

PHASES = ("prefill", "decode", "update")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a .gin file or a preset")
    add("--topology", metavar="NAME", required=True, help="such as v5e-16, h100, h100-8 or l4")
    add("--mean-length", metavar="T", type=int, help="of a reply (default: a third of the limit)")
    options.add_gin_param(parser, "Model.lora_rank = 16")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    target = find_target(arguments.topology)
    options.require_at_least(arguments, mean_length=1)

    from adaroll_jax.config.gin_loader import load_config
    from adaroll_jax.devices.plan import plan

    found = plan(load_config(arguments.config, arguments.gin_param), target, arguments.mean_length)
    print(json.dumps(found) if arguments.json else as_text(found))


def as_text(found: dict[str, Any]) -> str:
    mesh = " × ".join(f"{size} {axis}" for axis, size in found["mesh"].items())
    chips = f"{found['chips']} chip" + "s" * (found["chips"] > 1)
    lines = [f"{found['topology']}: {chips} as {mesh}. GiB a chip, at the longest sequences:"]
    state = "weights" if found["moments_on_host"] else "weights and optimiser"
    labels = {"state": state} | ({"teacher": "teacher"} if found["teacher_bytes"] else {})
    labels |= {x: f"in {x}" for x in PHASES} | {"limit": "available"}
    lines += [f"  {label:<22}{found[f'{name}_bytes'] / GIB:7.2f}" for name, label in labels.items()]
    if found["moments_on_host"]:
        lines.append("The optimiser's moments wait on the host between updates.")
    lines.append(
        "The cache holds {cached_tokens:,} tokens, for up to {slots} rollouts at once. Attention "
        "is by {kernels[update]} in the update, and by {kernels[decode]} in decoding.".format(
            **found
        )
    )
    if not found["fits"]:
        return "\n".join(
            [*lines, f"It does not fit. Take more chips, or {' or '.join(found['advice'])}."]
        )
    timing = (
        "It fits. This is arithmetic, and not a measurement: if a reply has {mean_length:,.0f} "
        "tokens on average, a step takes {step_seconds:,.0f} s, at {tokens_per_second:,.0f} tokens "
        "a second. Decoding takes {decode_seconds:,.0f} s of that, at "
        "{decode_tokens_per_second:,.0f} tokens a second."
    )
    return "\n".join([*lines, timing.format(**found["estimate"])])
