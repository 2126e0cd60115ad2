"""`adaroll data`."""

import argparse
import json
import sys
from typing import Any

from adaroll_jax.cli import options


def register(commands: Any) -> None:
    summary = "Print a source's rows as the trainer reads them, as JSON Lines."
    parser = commands.add_parser("data", help=summary, description=summary)
    parser.add_argument("source", metavar="SOURCE", help="a hub name, a file or 'arithmetic'")
    options.add_columns(parser, default_split="train")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from adaroll_jax.data.layouts import Columns
    from adaroll_jax.data.reading import read_split
    from adaroll_jax.data.settings import QUESTION, Data, filled

    options.find_user_modules(arguments.source)
    data = Data(
        question_column=arguments.question_column,
        answer_column=arguments.answer_column,
        prompt=arguments.prompt or QUESTION,
        encoding=arguments.encoding,
    )
    questions = read_split(
        arguments.source, Columns.of(data), prefer="train", split=arguments.split
    )
    for question in questions:
        text = filled(data.prompt, dict(question.fields, question=question.text))
        row: dict[str, Any] = {"question": text, "answer": question.answer}
        if question.earlier_turns:
            row["earlier_turns"] = [turn._asdict() for turn in question.earlier_turns]
        if question.started_reply:
            row["started_reply"] = question.started_reply
        print(json.dumps(row))
    print(f"Read {len(questions)} questions", file=sys.stderr)
