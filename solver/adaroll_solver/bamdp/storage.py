"""A policy's file.

It holds the solved tables and not only the problem, so a later release takes the same decisions.
"""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from adaroll_solver.archive import Format
from adaroll_solver.arguments import whole_number
from adaroll_solver.bamdp import joint_states
from adaroll_solver.bamdp.blocks import Blocks, cut
from adaroll_solver.bamdp.decision_rule import DecisionRule
from adaroll_solver.bamdp.problem import Problem, make_problem
from adaroll_solver.bamdp.utilities import Utility
from adaroll_solver.errors import InputError
from adaroll_solver.priors import Prior, as_rows, from_rows

FORMAT = Format("policy", 1, "Copy it again, or solve and save the policy again.")
FIGURES = {"method": str, "exact": bool, "value": float, "value_error": float, "upper_bound": float}
_LIMITS = ("batch_size", "budget", "min_group", "max_group")


def write(path: str | os.PathLike[str], rule: DecisionRule, figures: dict[str, Any]) -> None:
    problem, prior, blocks = rule.problem, rule.problem.prior, rule.blocks
    if isinstance(prior, Prior):
        priors = {"prior": as_rows(prior).tolist()}
    else:  # under another name, so that a release which lacks them refuses the file
        priors = {"question_priors": [as_rows(x).tolist() for x in prior.priors]}
    header = {
        **{name: getattr(problem, name) for name in (*_LIMITS, "utility", "combine")},
        **priors,
        "block_size": blocks.block_size if blocks else None,
        **figures,
    }
    arrays = {"score": problem.score, "index": rule.index}
    arrays |= {f"best_{run}": best for run, best in enumerate(blocks.best if blocks else [])}
    FORMAT.write(path, header, arrays)


def unpack(header: dict[str, Any], array: Callable[[str], np.ndarray]) -> dict[str, Any]:
    """The arguments of the stored `Policy`."""
    problem, indices = _problem(header, array("score")), array("index")
    if indices.shape != problem.index_shape or not np.isfinite(indices).all():
        raise InputError("its index does not fit its limits")
    blocks = None
    if header["block_size"] is not None:
        block_size = whole_number("block_size", header["block_size"], 1)
        runs = cut(problem, block_size)
        for run in runs:
            joint_states.check_size(run.block)
        blocks = Blocks(problem, block_size, [array(f"best_{i}") for i in range(len(runs))])

    for name, kind in FIGURES.items():
        if type(header[name]) is not kind or (kind is float and not math.isfinite(header[name])):
            raise InputError(f"its {name} is {header[name]!r}")
    figures = {name: header[name] for name in FIGURES}
    return {"problem": problem, "index": indices, "blocks": blocks, **figures}


def _problem(header: dict[str, Any], score: np.ndarray) -> Problem:
    """Rebuilds the stored problem, with the same checks as a caller's arguments get."""
    each = [from_rows(np.array(rows)) for rows in header.get("question_priors", [])]
    problem = make_problem(
        **{name: header[name] for name in _LIMITS},
        utility=Utility(lambda *_: score, header["combine"]),
        prior=each or from_rows(np.array(header["prior"])),
    )
    return dataclasses.replace(problem, utility=str(header["utility"]))
