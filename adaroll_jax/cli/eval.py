"""Measure a model's unbiased pass@k, with 95% confidence intervals, and its rewards."""

import argparse
import json
import logging

from adaroll_jax.base.paths import user_path
from adaroll_jax.cli import sampling_options

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sampling_options.add_arguments(parser, default_split="test")


def run(arguments: argparse.Namespace) -> None:
    sampling = sampling_options.evaluation(arguments)

    from adaroll_jax.inference.accuracy import mean_with_interval, named_pass_rates, reward_metrics

    if _was_trained_on(arguments):
        logger.warning("The run trained on these questions. Its eval.jsonl has held-out ones.")
    scores, samples = sampling.scores(), sampling.samples
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    estimates = {k: mean_with_interval(x) for k, x in named_pass_rates(scores, samples, ks).items()}
    rewards = reward_metrics(scores)
    if arguments.json:
        report = {"questions": len(sampling.task), "samples": samples, **sampling.faults, **rewards}
        report |= {name: mean for name, (mean, *_) in estimates.items()}
        intervals = {name: ends for name, (_, *ends) in estimates.items()}
        print(json.dumps(report | {"intervals": intervals}))
        return
    print(f"{len(sampling.task)} questions, {samples} samples each")
    for name, (mean, low, high) in estimates.items():
        print(f"  {name:<9} {mean:.3f}  (95% interval {low:.3f} to {high:.3f})")
    if len(scores.parts) > 1 and scores.decided_by:
        print(f"  A success is when {scores.decided_by!r} reaches 1.")
    if list(scores.parts) != ["maths"]:
        print(*(f"  {k:<9} {x:.3f}" for k, x in rewards.items() if x is not None), sep="\n")


def _was_trained_on(arguments: argparse.Namespace) -> bool:
    from adaroll_jax.data.settings import ARITHMETIC
    from adaroll_jax.runs.stored_model import find_run

    run = find_run(arguments.model)
    if not run or "data" in run.record().passed() or run.config().data.source != arguments.data:
        return False
    has_no_test_split = arguments.data == ARITHMETIC or user_path(arguments.data).is_file()
    return has_no_test_split or arguments.split == "train"
