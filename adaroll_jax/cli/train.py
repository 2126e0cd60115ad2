"""Train a model. The same command again resumes from the latest checkpoint."""

import argparse

from adaroll_jax.cli import cluster
from adaroll_jax.cli.options import add_gin_param
from adaroll_jax.config.presets import preset_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help=f"a .gin file, or a preset: {', '.join(preset_names())}")
    add("--workdir", metavar="DIR", required=True, help="the run's folder, local or gs://")
    add_gin_param(parser, "Run.steps = 10")
    cluster.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from adaroll_jax.config.gin_loader import load_config

    config = load_config(arguments.config, arguments.gin_param)

    from adaroll_jax.training.start import train

    with cluster.joined(arguments):
        result = train(config, arguments.workdir)

    steps = max([0, *(row["step"] for row in result.metrics + result.evaluations)])
    print(f"The run in {arguments.workdir} is at step {steps}")
    if result.evaluations:
        first, last = result.evaluations[0], result.evaluations[-1]
        print(f"Held-out accuracy on {last['questions']} questions:")
        # A run that began without evaluation has no "before".
        for label, row in (("before", first), ("after", last))[first["step"] > 0 :]:
            names = ["pass@1", "pass@8"] + ["reward"] * bool(config.data.reward)
            figures = [f"{name} {row[name]:.3f}" for name in names if row.get(name) is not None]
            print(f"  {label:<6}  {'  '.join(figures)}  (step {row['step']})")
