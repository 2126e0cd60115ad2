"""Solve how to spend a batch's rollouts, and say how good the policy is."""

import argparse
import json

from adaroll_jax.base.errors import InputError
from adaroll_jax.cli import options

REPORTED = (
    *("batch_size", "budget", "min_group", "max_group", "block_size", "utility"),
    *("method", "exact", "value", "value_error", "upper_bound", "uniform_value"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_problem(parser, default_prior="0.5,0.5")
    add = parser.add_argument
    add("--utility", metavar="U", default="mixed", help=f"{options.UTILITY_HELP} (default: mixed)")
    add("--method", default="auto", help="exact, index or lowest_first (default: chosen by cost)")
    add("--out", metavar="FILE", help="store the allocation policy, for load_policy")
    add("--plot", metavar="FILE", help=f"draw it: {', '.join(options.PICTURES)}")


def run(arguments: argparse.Namespace) -> None:
    out = options.output_file("--out", arguments.out)
    plot = options.output_file("--plot", arguments.plot, options.PICTURES)
    if out and out == plot:
        raise InputError("--out and --plot must be different files")

    from adaroll_solver.bamdp.solve import DEFAULT_PRIOR
    from adaroll_solver.priors import as_rows

    prior = options.given_prior(arguments) or DEFAULT_PRIOR
    policy = options.solve(arguments, arguments.utility, prior, method=arguments.method)
    if out:
        policy.save(out)
    if plot:
        plot.parent.mkdir(parents=True, exist_ok=True)
        policy.plot().savefig(plot, dpi=150)
    report = {name: getattr(policy, name) for name in REPORTED} | {"prior": as_rows(prior).tolist()}
    print(json.dumps(report) if arguments.json else policy)
