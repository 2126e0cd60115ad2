"""The entry point: runs a subcommand, and turns bad input into a message and exit status 2."""

import argparse
import contextlib
import importlib.metadata
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from adaroll_jax.base.errors import InputError, printable
from adaroll_jax.cli import (
    bench,
    compare,
    data,
    difficulty,
    evaluate,
    export,
    grade,
    plan,
    report,
    simulate,
    solve,
    train,
)
from adaroll_jax.devices.targets import GPU_SHARE

COMMANDS = [
    train,
    plan,
    bench,
    compare,
    report,
    solve,
    simulate,
    evaluate,
    difficulty,
    data,
    grade,
    export,
]


class _Warnings(logging.Handler):
    """Looks standard error up each time, since a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not end a run
            print(f"adaroll: warning: {printable(record.getMessage())}", file=sys.stderr)


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax logs a traceback from each thread of a failed save, and then raises the failure."""
    return record.levelno != logging.ERROR


def cache_in(folder: str) -> dict[str, str]:
    """JAX's variables. By itself it keeps only programs that took a second, and many take less."""
    return {
        "JAX_COMPILATION_CACHE_DIR": folder,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    }


def _keep_compiled_programs() -> None:
    """JAX reads this as it is imported. A user's own value, empty for no cache, comes first."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    with contextlib.suppress(OSError):  # a read-only home only costs time
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
            (folder := home / "adaroll" / "compiled").mkdir(mode=0o700, parents=True, exist_ok=True)
            os.environ.update(cache_in(str(folder)) | os.environ)


def _use_most_of_a_gpu() -> None:
    """By itself JAX takes only 75% of the memory. A user's own share comes first."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_SHARE))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="adaroll", description="GRPO with rollouts allocated by a Bayes-adaptive MDP."
    )
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # run from a clone
        version = importlib.metadata.version("adaroll-jax")
        parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.register(commands)
    arguments = parser.parse_args(argv)

    logger, warnings = logging.getLogger("adaroll_jax"), _Warnings(logging.WARNING)
    logger.addHandler(warnings)
    logger.propagate = False  # a dependency's handler on the root logger would repeat them
    logging.getLogger("absl").addFilter(_is_news)
    _keep_compiled_programs()
    _use_most_of_a_gpu()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not be text
    try:
        arguments.run(arguments)
    except InputError as error:
        print(f"adaroll: error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # nothing left to flush
        return 141
    except OSError as error:  # a full disk, a lost connection: no fault in the code to trace
        print(f"adaroll: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("adaroll: interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(warnings)
        logging.getLogger("absl").removeFilter(_is_news)
        logger.propagate = True
    return 0
