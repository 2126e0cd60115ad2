"""`adaroll bench`."""

import argparse
import dataclasses
import json
from typing import Any

from adaroll_jax.cli import options

MODELS = ["tiny", "smollm2-135m", "qwen3-0.6b", "qwen2.5-1.5b", "llama3.2-3b"]
# Each flag's meaning, and its default on a CPU and on an accelerator.
SIZES = {
    "questions": ("of 8 rollouts each", 4, 32),
    "new_tokens": ("the longest rollout", 64, 1024),
    "slots": ("as Sampling.slots", 32, 64),
    "micro_batch": ("as Optimizer.micro_batch", 4, 4),
    "rounds": ("steps to time, after one that compiles", 3, 3),
}


def register(commands: Any) -> None:
    summary = "Time steps on random weights, on whatever devices there are. Nothing is downloaded."
    parser = commands.add_parser("bench", help=summary, description=summary)
    add = parser.add_argument
    add("--model", choices=MODELS, help="its shapes (default: by the device's memory)")
    add("--layers", metavar="N", type=int, help="in place of the model's own number")
    for name, (meaning, on_cpu, elsewhere) in SIZES.items():
        default = f"{on_cpu} on a CPU, or else {elsewhere}" if on_cpu != elsewhere else on_cpu
        add(f"--{name.replace('_', '-')}", metavar="N", type=int, help=f"{meaning} ({default})")
    add("--attention", default="auto", help="as Model.attention")
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    import jax

    from adaroll_jax.devices.measure import measure
    from adaroll_jax.model import architecture as known
    from adaroll_jax.model.mesh import device_memory, make_mesh
    from adaroll_jax.model.settings import Mesh, Model
    from adaroll_jax.sampling.settings import Sampling

    on_cpu, given = jax.default_backend() == "cpu", vars(arguments)
    options.require_at_least(arguments, **dict.fromkeys([*SIZES, "layers"], 1))
    sizes: dict[str, int] = {
        name: given[name] or (few if on_cpu else many) for name, (_, few, many) in SIZES.items()
    }
    gib = (device_memory(make_mesh(Mesh())) or 0) * jax.device_count() / 2**30
    # Training holds 16 bytes a weight, and needs room for its cache and its activations.
    name = arguments.model or MODELS[1 + sum(gib >= least for least in (28, 48, 70))]
    shapes = [known.TINY_ARCHITECTURE, known.SMOLLM2_135M, known.QWEN_3_0_6B]
    shape = [*shapes, known.QWEN_2_5_1_5B, known.LLAMA_3_2_3B][MODELS.index(name)]
    found = {"model": name} | measure(
        dataclasses.replace(shape, layers=arguments.layers or shape.layers),
        Model(
            dtype="float32" if on_cpu else "bfloat16",
            remat=not on_cpu,
            attention=arguments.attention,
        ),
        Sampling(slots=sizes.pop("slots"), max_new_tokens=sizes.pop("new_tokens")),
        **sizes,
    )
    print(json.dumps(found) if arguments.json else _as_text(found))


def _as_text(found: dict[str, Any]) -> str:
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
        ]
    )
