"""A policy's file: a zip of NumPy arrays (.npz), one of which is a JSON header.

It holds the solved tables and not only the problem, so a later release takes the same decisions.
The zip's checksums catch damage.
"""

import dataclasses
import json
import math
import os
import uuid
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from adaroll_solver import exact
from adaroll_solver.arguments import whole_number
from adaroll_solver.blocks import Blocks, cut
from adaroll_solver.priors import as_rows, from_rows
from adaroll_solver.problem import Problem, make_problem
from adaroll_solver.utilities import Utility

FORMAT = "adaroll-policy"
FORMAT_VERSION = 1
LARGEST_CONTENT = 2**31  # bytes, unpacked: more than any policy within the solver's limits
FIGURES = {"method": str, "exact": bool, "value": float, "value_error": float, "upper_bound": float}
_LIMITS = ("batch_size", "budget", "min_group", "max_group")


class Stored(NamedTuple):
    problem: Problem
    indices: np.ndarray
    blocks: Blocks | None
    figures: dict[str, Any]


class _NewerFormat(Exception):
    pass


def write(path: str | os.PathLike[str], stored: Stored) -> None:
    problem, indices, blocks, figures = stored
    header = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **{name: getattr(problem, name) for name in (*_LIMITS, "utility", "combine")},
        "prior": as_rows(problem.prior).tolist(),
        "block_size": blocks.block_size if blocks else None,
        **figures,
    }
    arrays: dict[str, Any] = {
        "header": json.dumps(header),
        "score": problem.score,
        "index": indices,
    }
    arrays |= {f"best_{run}": best for run, best in enumerate(blocks.best if blocks else [])}

    target = Path(os.path.expanduser(path)).resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.new"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            np.savez_compressed(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:  # name the caller's file, and not the draft
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if draft.exists():
            draft.unlink()


def read(path: str | os.PathLike[str]) -> Stored:
    with open(os.path.expanduser(path), "rb") as file:
        try:
            return _unpack(file)
        except _NewerFormat as version:
            raise ValueError(
                f"{path} has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}: upgrade adaroll-jax"
            ) from None
        except Exception as error:  # zipfile, zlib, NumPy and json each have errors of their own
            raise ValueError(
                f"{path} is damaged, or is not a saved policy ({error}). "
                "Copy it again, or solve and save the policy again."
            ) from None


def _unpack(file: IO[bytes]) -> Stored:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > LARGEST_CONTENT:
            raise ValueError(f"it unpacks to more than {LARGEST_CONTENT:,} bytes")
        if damaged := archive.testzip():
            raise ValueError(f"{damaged} fails its checksum")

        def array(name: str) -> np.ndarray:
            with archive.open(f"{name}.npy") as member:
                return np.lib.format.read_array(member, allow_pickle=False)

        header = json.loads(array("header").item())
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}")
        if whole_number("format_version", header["format_version"], 1) > FORMAT_VERSION:
            raise _NewerFormat(header["format_version"])

        problem, indices = _problem(header, array("score")), array("index")
        if indices.shape != problem.score.shape or not np.isfinite(indices).all():
            raise ValueError("its index does not fit its limits")
        blocks = None
        if header["block_size"] is not None:
            block_size = whole_number("block_size", header["block_size"], 1)
            runs = cut(problem, block_size)
            for run in runs:
                exact.check_size(run.block)
            blocks = Blocks(problem, block_size, [array(f"best_{i}") for i in range(len(runs))])

    for name, kind in FIGURES.items():
        if type(header[name]) is not kind or (kind is float and not math.isfinite(header[name])):
            raise ValueError(f"its {name} is {header[name]!r}")
    return Stored(problem, indices, blocks, {name: header[name] for name in FIGURES})


def _problem(header: dict[str, Any], score: np.ndarray) -> Problem:
    """Through the same checks as a caller's arguments."""
    problem = make_problem(
        **{name: header[name] for name in _LIMITS},
        utility=Utility(lambda *_: score, header["combine"]),
        prior=from_rows(np.array(header["prior"])),
    )
    return dataclasses.replace(problem, utility=str(header["utility"]))
