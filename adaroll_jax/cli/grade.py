"""Grade rows that have a response and an answer, and print each with its reward."""

import argparse
import contextlib
import logging
import sys

from adaroll_jax.base.errors import InputError, warn_of
from adaroll_jax.base.paths import existing_file
from adaroll_jax.cli import options

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="JSON Lines, JSON, CSV, TSV or Parquet")
    add("--reward", metavar="MODULE:FUNCTION", help="your own, in place of the maths grader")
    add("--deadline", metavar="SECONDS", type=float, help="for one answer (5, or 60 with --reward)")
    add("--workers", metavar="K", type=int, default=2, help="processes for algebra (default: 2)")
    add("--strict", action="store_true", help="read only a marked answer, such as a boxed one")
    options.add_reading(parser)


def run(arguments: argparse.Namespace) -> None:
    from adaroll_jax.config.rewards import make_rewards
    from adaroll_jax.data.files.json_rows import json_text, with_numbers
    from adaroll_jax.data.files.rows import file_rows
    from adaroll_jax.data.question import Question
    from adaroll_jax.data.reader import Reader, read_response
    from adaroll_jax.data.rollout import Rollout, TokenSequence
    from adaroll_jax.inference.held_out import for_json
    from adaroll_jax.rewards.protocol import TrainerState
    from adaroll_jax.rewards.scoring import Scoresheet
    from adaroll_jax.tasks.settings import Data

    limits = {"grading_workers": arguments.workers}
    if arguments.deadline is not None:
        limits |= dict.fromkeys(["grading_seconds", "reward_seconds"], arguments.deadline)
    rewards = make_rewards(Data(reward=arguments.reward, strict_grading=arguments.strict, **limits))
    file = existing_file(arguments.file)
    reading = options.given(arguments, "encoding", "as_written")
    # A model may write anything, so its response is not checked for damage.
    data = Data(**reading, answer_lists=arguments.answer_lists, ignore_columns=("response",))
    if not (rows := list(file_rows(file, ["response"], ["answer"], **reading))):
        raise InputError(f"{arguments.file} holds no row")
    replies = {}  # all are read before any is printed
    for index, (origin, row) in enumerate(rows):
        response, gold = read_response(row, origin, Reader(data))
        if gold.answer:
            whole = with_numbers(row) if arguments.reward else None
            question = Question(
                "", gold.answer, origin, other_answers=gold.others, row=whole, from_file=True
            )
            replies[index] = Rollout(question, [TokenSequence([])], response=response)

    with contextlib.closing(rewards):
        if replies:
            rewards.check_rows([reply.question for reply in replies.values()])
        sheet = Scoresheet(rewards, TrainerState())
        sheet.add(replies)
        scores = rewards.scores(sheet.grades(list(replies)))
    graded = {index: for_json(x) for index, x in zip(replies, scores.reward, strict=True)}
    for index, (_, row) in enumerate(rows):
        print(json_text(row | {"reward": graded.get(index)}))
    ungraded = [origin for index, (origin, _) in enumerate(rows) if graded.get(index) is None]
    warn_of(ungraded, "%d rows have no answer or no grade")
    if late := scores.timed_out.sum():
        logger.warning("%d answers passed the deadline.", late)
    print(
        f"{(scores.success == 1).sum()} of {len(rows) - len(ungraded)} are right", file=sys.stderr
    )
