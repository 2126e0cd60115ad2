"""Train several configs on the same seeds, and say which is better. It resumes."""

import argparse
import json

from adaroll_jax.base.errors import InputError
from adaroll_jax.cli import cluster, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("configs", metavar="CONFIG", nargs="+", help="presets or .gin files")
    add("--baseline", metavar="NAME", help="the config to compare with (default: the first)")
    add("--seeds", metavar="S", type=int, required=True, help="how many seeds")
    add("--workdir", metavar="DIR", required=True, help="runs go to DIR/CONFIG/seed-K")
    add("--first-seed", metavar="K", type=int, default=0, help="default: 0")
    add("--target", metavar="P", type=float, help="a pass@1 (default: the baseline's last)")
    tuned = "first choose each config's best of these, on other seeds"
    add("--learning-rates", metavar="RATE", type=float, nargs="+", help=tuned)
    add("--tuning-seeds", metavar="S", type=int, help="how many seeds a rate gets (default: 2)")
    options.add_gin_param(parser, "Run.steps = 100")
    add("--json", action="store_true", help="print one JSON object")
    cluster.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    options.require_at_least(arguments, seeds=1, first_seed=0, tuning_seeds=1)
    if arguments.tuning_seeds and not arguments.learning_rates:
        raise InputError("--tuning-seeds needs --learning-rates")

    from adaroll_jax.config.gin_loader import load_config
    from adaroll_jax.study.compare import by_file_name, compare

    sources = by_file_name(arguments.configs)
    configs = {name: load_config(x, arguments.gin_param) for name, x in sources.items()}
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    given = options.given(arguments, "baseline", "target", "learning_rates", "tuning_seeds")
    with cluster.joined(arguments):
        comparison = compare(configs, arguments.workdir, seeds=seeds, **given)
    print(json.dumps(comparison) if arguments.json else comparison)
