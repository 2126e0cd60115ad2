"""Time steps on random weights, on whatever devices there are. Nothing is downloaded."""

import argparse
import json
from typing import Any

from adaroll_jax.cli import options

# Each flag's meaning, and its default on a CPU and on an accelerator.
SIZES = {
    "questions": ("of 8 rollouts each", 4, 32),
    "new_tokens": ("the longest rollout", 64, 1024),
    "slots": ("as Sampling.slots", 32, None),
    "micro_batch": ("as Optimizer.micro_batch", 4, None),
    "rounds": ("steps to time, after one that compiles", 3, 3),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", help="whose shapes, such as qwen3-0.6b (default: by the memory)")
    add("--layers", metavar="N", type=int, help="in place of the model's own number")
    for name, (meaning, on_cpu, elsewhere) in SIZES.items():
        default = (
            f"{on_cpu} on a CPU, or else {elsewhere or 'auto'}" if on_cpu != elsewhere else on_cpu
        )
        add(f"--{name.replace('_', '-')}", metavar="N", type=int, help=f"{meaning} ({default})")
    add("--attention", default="auto", help="as Model.attention")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from adaroll_jax.devices.benchmark import benchmark

    options.require_at_least(arguments, **dict.fromkeys([*SIZES, "layers"], 1))
    sizes = {name: getattr(arguments, name) or usual for name, usual in usual_sizes().items()}
    found = benchmark(arguments.model, arguments.layers, arguments.attention, **sizes)
    print(json.dumps(found) if arguments.json else as_text(found))


def usual_sizes() -> dict[str, Any]:
    import jax

    on_cpu = jax.default_backend() == "cpu"
    return {name: few if on_cpu else many for name, (_, few, many) in SIZES.items()}


def as_text(found: dict[str, Any]) -> str:
    def line(label: str, figure: str, form: str) -> str:
        middle, least, most = (format(x, form) for x in found[figure])
        return f"  {label:<48}{middle} ({least} to {most})"

    gflops, gigabytes = (f"{found[f'{x}_rate'] / 1e9:,.0f}" for x in ("matmul", "memory"))
    return "\n".join(
        [
            "{model} in {dtype} on {devices} × {device}, {tokens:,} tokens a step:".format(**found),
            line("tokens a second, sampled and trained on", "tokens_per_second", ",.0f"),
            line("tokens a second in decoding", "decode_tokens_per_second", ",.0f"),
            line(f"the update's share of {gflops} GFLOP/s", "update_share", ".0%"),
            line(f"decoding's share of {gigabytes} GB/s", "decode_share", ".0%"),
            line("seconds of compiling, which those include", "compile_seconds", ".1f"),
        ]
    )
