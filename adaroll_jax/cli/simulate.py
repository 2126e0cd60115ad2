"""From logged outcomes, say what each utility would gain over equal groups."""

import argparse
import json
import logging
from typing import Any

from adaroll_jax.base.errors import as_input_error
from adaroll_jax.base.tables import aligned
from adaroll_jax.cli import options

logger = logging.getLogger(__name__)

FEW_QUESTIONS = 100
SIMULATED_GROUPS = 128_000  # by default, which gives a standard error of about 0.001


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="successes and attempts a question, or a run's metrics.jsonl")
    options.add_problem(parser, default_prior="fitted to FILE")
    add(
        "--utility",
        metavar="U",
        action="append",
        help=f"{options.UTILITY_HELP}; may be repeated (default: all nine)",
    )
    add("--components", metavar="K", type=int, default=1, help="Betas to fit (default: 1)")
    add(
        "--rates",
        choices=["observed", "posterior"],
        help="take successes / attempts as the pass rate, or draw it from the fitted posterior "
        "(default: observed if 95%% of questions have 32 attempts or more)",
    )
    add("--waves", metavar="K", type=int, default=4, help="as Allocation.waves (default: 4)")
    add("--batches", metavar="K", type=int, help="to simulate (default: 128,000 groups' worth)")
    add("--seed", metavar="S", type=int, default=0)
    options.add_encoding(parser)


def run(arguments: argparse.Namespace) -> None:
    options.require_at_least(arguments, batch_size=1, waves=1, batches=2, seed=0)
    with as_input_error():
        report, prior = _simulate(arguments)
    print(json.dumps(report) if arguments.json else _describe(report, prior))


def _simulate(arguments: argparse.Namespace) -> tuple[dict[str, Any], str]:
    import numpy as np

    from adaroll_jax.data.files.pass_counts import read_pass_counts
    from adaroll_solver import fit_prior
    from adaroll_solver.bamdp import forecast
    from adaroll_solver.bamdp.utilities import UTILITIES
    from adaroll_solver.priors import as_rows

    successes, attempts = read_pass_counts(arguments.file, arguments.encoding)
    fitted = fit_prior(successes, attempts, components=arguments.components)
    if (repeated := int((attempts > 1).sum())) < FEW_QUESTIONS:
        logger.warning(
            "Only %d questions have two attempts or more: the forecast is rough.", repeated
        )
    prior = options.given_prior(arguments) or fitted
    policies = {u: options.solve(arguments, u, prior) for u in arguments.utility or UTILITIES}

    trusted = np.quantile(attempts, 0.05) >= forecast.TRUSTED_ATTEMPTS
    source = arguments.rates or ("observed" if trusted else "posterior")
    rates = successes / attempts
    if source == "posterior":
        rates = forecast.posterior_rates(successes, attempts, fitted, arguments.seed)
    batches = arguments.batches or max(SIMULATED_GROUPS // arguments.batch_size, 16)
    how = {"waves": arguments.waves, "batches": batches, "seed": arguments.seed}
    mixed, solved = forecast.uniform_shares(rates, arguments.batch_size, arguments.budget)
    report = {
        "questions": len(successes),
        "batch_size": arguments.batch_size,
        "budget": arguments.budget,
        "prior": as_rows(prior).tolist(),
        "rates": source,
        **how,
        "uniform": {"mixed": mixed, "solved": solved},
        "utilities": {
            name: forecast.forecast(policy, rates, **how) for name, policy in policies.items()
        },
    }
    return report, f"{prior} ({'given' if arguments.prior else 'fitted'})"


def _describe(report: dict[str, Any], prior: str) -> str:
    budget, uniform, waves = report["budget"], report["uniform"], report["waves"]
    in_waves = f"in {waves} waves"
    rows = [
        ["utility", "gradient", "gain", in_waves, "solved", "uniform needs", "own value"],
        ["uniform", f"{uniform['mixed']:.3f}", "", "", f"{uniform['solved']:.3f}", "", ""],
    ]
    for name, x in report["utilities"].items():
        needed = x["matching_budget"]
        rows.append(
            [
                name,
                f"{x['mixed']:.3f}",
                f"{x['mixed'] - uniform['mixed']:+.3f}",
                f"{x['mixed_in_waves']:.3f}",
                f"{x['solved']:.3f}",
                f"{needed} ({needed / budget:.2f}x)" if needed else "out of reach",
                f"{x['value']:.4g} against {x['uniform_value']:.4g}",
            ]
        )
    error = max(x["mixed_error"] for x in report["utilities"].values())
    rates = {"observed": "as observed", "posterior": "drawn from their posterior"}[report["rates"]]
    return "\n".join(
        [
            f"{report['questions']} questions, pass rates {rates}, prior {prior}",
            f"{report['batches']} batches of {report['batch_size']} questions, {budget} rollouts",
            "",
            *aligned(rows),
            "",
            f"gradient: the share of groups with both outcomes (standard error up to {error:.3f}),",
            f"  deciding one rollout at a time, and beside it in {waves} waves, as a trainer does",
            "solved: the share of groups with a success",
            "uniform needs: the budget at which equal groups give as many a gradient",
            "own value: the batch's mean utility, against that of equal groups",
        ]
    )
