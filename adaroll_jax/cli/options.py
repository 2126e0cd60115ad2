"""Options that several commands share."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adaroll_jax.base.errors import InputError, as_input_error
from adaroll_jax.base.paths import user_path

if TYPE_CHECKING:
    from adaroll_jax.config.config import Config
    from adaroll_solver import Policy
    from adaroll_solver.priors import Prior

PICTURES = (".png", ".svg", ".pdf")
UTILITY_HELP = "a utility's name, U1 to U6, or module:name for one of your own"


def find_user_modules(*names: object) -> None:
    """Lets a "module:name" be found in the working folder, as `python -m` would."""
    if any(":" in str(name) for name in names):
        sys.path.append("")


def find_config_modules(config: "Config") -> None:
    allocation, objective, data = config.allocation, config.objective, config.data
    find_user_modules(data.reward, data.source, data.eval_source, config.run.callbacks)
    find_user_modules(allocation.strategy, allocation.utility, config.optimizer.name)
    find_user_modules(objective.name, objective.advantage, data.tools, data.environment)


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
    for name, lowest in least.items():
        if (value := getattr(arguments, name)) is not None and value < lowest:
            raise InputError(f"--{name.replace('_', '-')} must be {lowest} or more, not {value}")


def add_gin_param(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "--gin_param",
        metavar="SETTING",
        action="append",
        default=[],
        help=f"changes a setting, as in {example!r}; may be repeated",
    )


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="of a text file, such as cp1252")


def add_answer_lists(parser: argparse.ArgumentParser) -> None:
    described = "whether any entry of a listed answer is right, or only all together"
    parser.add_argument("--answer-lists", choices=["any", "all"], help=described)


def add_columns(parser: argparse.ArgumentParser, default_split: str) -> None:
    for what in ("question", "answer"):
        parser.add_argument(
            f"--{what}-column", metavar="NAME", help="if it has an unusual name; a.b is nested"
        )
    parser.add_argument("--prompt", metavar="TEXT", help="as Data.prompt: '{body} {question}'")
    add_encoding(parser)
    add_answer_lists(parser)
    parser.add_argument(
        "--split",
        metavar="NAME",
        help=f"of a hub data set (default: {default_split}, if it has one)",
    )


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

    find_user_modules(utility)
    with as_input_error():
        return solve_policy(
            arguments.batch_size,
            arguments.budget,
            utility=load_utility("--utility", utility),
            prior=prior,
            min_group=arguments.min_group,
            max_group=arguments.max_group,
            block_size=arguments.block_size,
            **more,
        )
