"""Write a run's model as a folder that transformers loads."""

import argparse

from adaroll_jax.cli.options import add_step, given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="the run's folder")
    add("--out", metavar="DIR", required=True, help="a new or empty folder")
    add_step(parser)
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="(default: float32)")
    add("--base", metavar="SOURCE", help="where the run's base model is now, if it has moved")
    add("--adapter", action="store_true", help="write the LoRA adapters alone, for peft")


def run(arguments: argparse.Namespace) -> None:
    from adaroll_jax.runs.export import export

    export(arguments.folder, arguments.out, **given(arguments, "step", "dtype", "base", "adapter"))
    print(f"Exported to {arguments.out}")
