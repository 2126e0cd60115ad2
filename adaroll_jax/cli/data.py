"""Print a source's rows as the trainer reads them, as JSON Lines."""

import argparse
import json
import logging
import sys
from functools import partial

from adaroll_jax.base.errors import InputError
from adaroll_jax.cli import options

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a hub name, a file or 'arithmetic'")
    options.add_columns(parser, default_split="train")


def run(arguments: argparse.Namespace) -> None:
    from adaroll_jax.config.rewards import make_rewards
    from adaroll_jax.data.cells import present
    from adaroll_jax.data.layouts import ANSWER_NAMES
    from adaroll_jax.data.settings import filled
    from adaroll_jax.tasks.reading import read_split
    from adaroll_jax.tasks.settings import Data

    data = Data(**options.given(arguments, *options.COLUMNS))
    read = partial(read_split, arguments.source, data, prefer="train", split=arguments.split)
    try:
        questions = read()
    except InputError as for_the_grader:
        try:
            questions = read(make_rewards(data, lambda response: 0))
        except InputError:
            raise for_the_grader from None
        if any(present(question.row or {}, ANSWER_NAMES) for question in questions):
            raise
        logger.warning("These rows have no answer, so they need a reward of your own.")
    for question in questions:
        text = filled(data.prompt, dict(question.fields, question=question.text))
        optional = {
            "earlier_turns": [turn.as_message() for turn in question.earlier_turns],
            "later_turns": [turn.as_message() for turn in question.later_turns],
            "template_kwargs": question.template_kwargs,
            "other_answers": question.other_answers,
            "started_reply": question.started_reply,
        }
        others = {name: x for name, x in optional.items() if x}
        print(json.dumps({"question": text, "answer": question.answer, **others}))
    print(f"Read {len(questions)} questions", file=sys.stderr)
