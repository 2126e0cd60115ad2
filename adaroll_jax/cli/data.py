"""`adaroll data`."""

import argparse
import json
import logging
import sys
from functools import partial
from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.cli import options

logger = logging.getLogger(__name__)


def register(commands: Any) -> None:
    summary = "Print a source's rows as the trainer reads them, as JSON Lines."
    parser = commands.add_parser("data", help=summary, description=summary)
    parser.add_argument("source", metavar="SOURCE", help="a hub name, a file or 'arithmetic'")
    options.add_columns(parser, default_split="train")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from adaroll_jax.config.rewards import make_rewards
    from adaroll_jax.data.cells import present
    from adaroll_jax.data.layouts import ANSWER_NAMES, Columns
    from adaroll_jax.data.reading import read_split
    from adaroll_jax.data.settings import QUESTION, Data, filled

    options.find_user_modules(arguments.source)
    data = Data(
        question_column=arguments.question_column,
        answer_column=arguments.answer_column,
        prompt=arguments.prompt or QUESTION,
        encoding=arguments.encoding,
        answer_lists=arguments.answer_lists,
    )
    read = partial(
        read_split, arguments.source, Columns.of(data), prefer="train", split=arguments.split
    )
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
        row: dict[str, Any] = {"question": text, "answer": question.answer}
        if question.earlier_turns:
            row["earlier_turns"] = [turn.as_message() for turn in question.earlier_turns]
        if question.later_turns:
            row["later_turns"] = [turn.as_message() for turn in question.later_turns]
        if question.other_answers:
            row["other_answers"] = question.other_answers
        if question.started_reply:
            row["started_reply"] = question.started_reply
        print(json.dumps(row))
    print(f"Read {len(questions)} questions", file=sys.stderr)
