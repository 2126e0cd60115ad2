"""The entry point: runs a subcommand, and turns bad input into a message and exit status 2."""

import argparse
import contextlib
import importlib.metadata
import io
import logging
import os
import sys
from collections.abc import Sequence

from adaroll_jax.base.errors import InputError, printable
from adaroll_jax.base.machine import prepare_jax

_NAMES = (
    *("train", "check", "plan", "bench", "compare", "report", "solve", "simulate"),
    *("eval", "difficulty", "data", "grade", "export", "serve"),
)
COMMANDS = [importlib.import_module(f"adaroll_jax.cli.{name}") for name in _NAMES]


class _Warnings(logging.Handler):
    """Looks standard error up each time, since a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not end a run
            print(f"adaroll: warning: {printable(record.getMessage())}", file=sys.stderr)


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax logs a traceback from each thread of a failed save, and then raises the failure."""
    return record.levelno != logging.ERROR


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="adaroll", description="GRPO with rollouts allocated by a Bayes-adaptive MDP."
    )
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # run from a clone
        version = importlib.metadata.version("adaroll-jax")
        parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        name, summary = module.__name__.rpartition(".")[2], module.__doc__ or ""
        command = commands.add_parser(name, help=summary.replace("%", "%%"), description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)

    logger, warnings = logging.getLogger("adaroll_jax"), _Warnings(logging.WARNING)
    logger.addHandler(warnings)
    logger.propagate = False  # a dependency's handler on the root logger would repeat them
    logging.getLogger("absl").addFilter(_is_news)
    prepare_jax()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not be text
    try:
        arguments.run(arguments)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # nothing left to flush
        return 141
    except (InputError, OSError) as error:  # as of a full disk: no fault in the code to trace
        print(f"adaroll: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("adaroll: interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(warnings)
        logging.getLogger("absl").removeFilter(_is_news)
        logger.propagate = True
    return 0
