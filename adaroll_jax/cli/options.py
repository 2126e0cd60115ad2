"""Options that several commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adaroll_jax.base.errors import InputError, as_input_error
from adaroll_jax.base.paths import user_path

if TYPE_CHECKING:
    from adaroll_solver import Policy
    from adaroll_solver.priors import Prior

PICTURES = (".png", ".svg", ".pdf")
# The settings of Data that `add_columns` has options for.
COLUMNS = (
    *("question_column", "answer_column", "ignore_columns", "prompt"),
    *("encoding", "answer_lists", "as_written"),
)
UTILITY_HELP = "a utility's name, U1 to U6, or module:name for one of your own"


def given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the options that have a value."""
    return {name: x for name in names if (x := getattr(arguments, name)) is not None}


def add_step(parser: argparse.ArgumentParser) -> None:
    def step(text: str) -> int | str:
        return text if text == "best" else int(text)

    described = "a run's checkpoint, or 'best' (default: the latest)"
    parser.add_argument("--step", metavar="S", type=step, help=described)


def output_file(option: str, name: str | None, suffixes: Sequence[str] = ()) -> Path | None:
    """Checked before any time is spent."""
    if name is None:
        return None
    path = user_path(name).resolve()
    if path.is_dir():
        raise InputError(f"{option} must name a file, and {name!r} is a folder")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{option} must end in {', '.join(suffixes)}, not {name!r}")
    if blocking := next((folder for folder in path.parents if folder.is_file()), None):
        raise InputError(f"{option} cannot be written: {blocking} is a file, not a folder")
    return path


def require_at_least(arguments: argparse.Namespace, **least: int) -> None:
    for name, value in given(arguments, *least).items():
        if value < (lowest := least[name]):
            raise InputError(f"--{name.replace('_', '-')} must be {lowest} or more, not {value}")


def add_gin_param(parser: argparse.ArgumentParser, example: str) -> None:
    meaning = f"changes a setting, as in {example!r}; may be repeated"
    parser.add_argument("--gin_param", metavar="SETTING", action="append", default=[], help=meaning)


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="of a text file, such as cp1252")


def add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_encoding(parser)
    described = "whether any entry of a listed answer is right, or only all together"
    add("--answer-lists", choices=["any", "all"], help=described)
    described = "trust rows that a spreadsheet, a stray quote or a lost backslash may have changed"
    add("--as-written", action="store_const", const=True, help=described)


def add_columns(parser: argparse.ArgumentParser, default_split: str) -> None:
    add = parser.add_argument
    for what in ("question", "answer"):
        add(f"--{what}-column", metavar="NAME", help="if it has an unusual name; a.b is nested")
    add("--prompt", metavar="TEXT", help="as Data.prompt: '{body} {question}'")
    described = "a column that is no part of the question; may be repeated"
    add("--ignore-column", dest="ignore_columns", metavar="NAME", action="append", help=described)
    add_reading(parser)
    add("--split", metavar="NAME", help=f"of a hub data set (default: {default_split}, if any)")
    parser.set_defaults(default_split=default_split)


def add_problem(parser: argparse.ArgumentParser, default_prior: str) -> None:
    add = parser.add_argument
    add("--batch-size", metavar="B", type=int, required=True, help="questions in a batch")
    add("--budget", metavar="N", type=int, required=True, help="rollouts in a batch")
    add(
        "--prior",
        metavar="A,B",
        action="append",
        help=f"Beta(A, B); repeat it as A,B,WEIGHT for a mixture (default: {default_prior})",
    )
    add("--min-group", metavar="K", type=int, default=2, help="the smallest group (default: 2)")
    add("--max-group", metavar="K", type=int, help="the largest (default: 4 times the mean)")
    add("--block-size", metavar="K", type=int, help="solve blocks of K questions exactly")
    add("--json", action="store_true", help="print one JSON object")


def given_prior(arguments: argparse.Namespace) -> "Prior | None":
    from adaroll_solver import Beta, Mixture

    if not arguments.prior:
        return None
    try:
        parts = [[float(number) for number in text.split(",")] for text in arguments.prior]
    except ValueError:
        parts = [[]]
    if any(len(part) != (2 if len(parts) == 1 else 3) for part in parts):
        raise InputError(
            "--prior must be A,B such as 0.5,0.5, or be repeated as A,B,WEIGHT for a mixture, "
            f"not {' and '.join(map(repr, arguments.prior))}"
        )
    with as_input_error("--prior: "):
        betas = [Beta(*part[:2]) for part in parts]
        return betas[0] if len(parts) == 1 else Mixture([part[2] for part in parts], betas)


def solve(arguments: argparse.Namespace, utility: str, prior: "Prior", **more: Any) -> "Policy":
    from adaroll_jax.config.allocation import load_utility
    from adaroll_solver import solve_policy

    sizes = given(arguments, "batch_size", "budget", "min_group", "max_group", "block_size")
    with as_input_error():
        return solve_policy(
            **sizes, utility=load_utility("--utility", utility), prior=prior, **more
        )
