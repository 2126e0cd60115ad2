"""`adaroll grade`."""

import argparse
import logging
import math
import sys
from typing import Any

from adaroll_jax.checks import InputError, existing_file, some_of
from adaroll_jax.cli import options

logger = logging.getLogger(__name__)


def register(commands: Any) -> None:
    summary = "Grade rows that have a response and an answer, and print each with its reward."
    parser = commands.add_parser("grade", help=summary, description=summary)
    add = parser.add_argument
    add("file", metavar="FILE", help="JSON Lines, JSON, CSV, TSV or Parquet")
    add("--reward", metavar="MODULE:FUNCTION", help="your own, in place of the maths grader")
    add(
        "--deadline", metavar="SECONDS", type=float, default=5.0, help="for one answer (default: 5)"
    )
    add("--workers", metavar="K", type=int, default=2, help="processes for algebra (default: 2)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from adaroll_jax.tasks.files.json_rows import json_text
    from adaroll_jax.tasks.files.rows import file_rows
    from adaroll_jax.tasks.layouts import read_response
    from adaroll_jax.tasks.reward import closing, make_verifier, settled, timeouts
    from adaroll_jax.tasks.settings import Data

    options.find_user_modules(arguments.reward)
    verifier = make_verifier(
        Data(
            reward=arguments.reward,
            grading_seconds=arguments.deadline,
            grading_workers=arguments.workers,
        )
    )
    rows = list(file_rows(existing_file(arguments.file), ["response"], ["answer"]))
    if not rows:
        raise InputError(f"{arguments.file} holds no row")
    pairs = [read_response(row, origin) for origin, row in rows]  # all, before any is printed

    right, ungraded = 0, []
    with closing(verifier):
        verdicts = [verifier(given, answer) if answer else math.nan for given, answer in pairs]
        for (origin, row), verdict in zip(rows, map(settled, verdicts), strict=True):
            reward = None if math.isnan(verdict) else int(verdict)
            print(json_text(row | {"reward": reward}))
            right += reward or 0
            if reward is None:
                ungraded.append(origin)
    if ungraded:
        logger.warning("%d rows have no answer or no grade: %s", len(ungraded), some_of(ungraded))
    if late := timeouts(verifier):
        logger.warning("%d answers passed the deadline, and scored 0.", late)
    print(f"{right} of {len(rows) - len(ungraded)} are right", file=sys.stderr)
