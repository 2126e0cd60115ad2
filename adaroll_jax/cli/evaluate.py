"""`adaroll eval`."""

import argparse
import json
import logging
from typing import Any

from adaroll_jax.checks import user_path
from adaroll_jax.cli import sampled

logger = logging.getLogger(__name__)


def register(commands: Any) -> None:
    summary = "Measure a model's unbiased pass@k, with 95% confidence intervals."
    parser = commands.add_parser("eval", help=summary.replace("%", "%%"), description=summary)
    sampled.add_arguments(parser, default_split="test")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    rollouts, samples = sampled.Sampled(arguments, default_split="test"), arguments.samples

    import numpy as np

    from adaroll_jax.evaluation.accuracy import mean_with_interval, pass_at_k
    from adaroll_jax.runs.stored_model import find_run
    from adaroll_jax.tasks.settings import ARITHMETIC

    if (trained := find_run(arguments.model)) and trained.config().data.source == arguments.data:
        has_no_test_split = arguments.data == ARITHMETIC or user_path(arguments.data).is_file()
        if has_no_test_split or arguments.split == "train":
            logger.warning("The run trained on these questions. Its eval.jsonl has held-out ones.")

    outcomes = np.concatenate([batch.outcome for batch in rollouts.batches()]).reshape(-1, samples)
    successes = (outcomes == 1).sum(axis=1).tolist()
    estimates = {
        f"pass@{k}": mean_with_interval(np.array([pass_at_k(s, samples, k) for s in successes]))
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))})
    }
    if arguments.json:
        report = {"questions": len(successes), "samples": samples, **rollouts.faults}
        report |= {name: mean for name, (mean, *_) in estimates.items()}
        intervals = {name: ends for name, (_, *ends) in estimates.items()}
        print(json.dumps(report | {"intervals": intervals}))
        return
    print(f"{len(successes)} questions, {samples} samples each")
    for name, (mean, low, high) in estimates.items():
        print(f"  {name:<9} {mean:.3f}  (95% interval {low:.3f} to {high:.3f})")
