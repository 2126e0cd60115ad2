"""A policy's file.

It holds the solved tables and not only the problem, so a later release takes the same decisions.
"""

import dataclasses
import math
import os
from typing import Any

import numpy as np

from adaroll_solver.archive import Format, Header
from adaroll_solver.arguments import whole_number
from adaroll_solver.bamdp.blocks import Blocks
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
        priors = {"question_priors": [as_rows(x).tolist() for x in prior]}
    header = {
        **{name: getattr(problem, name) for name in (*_LIMITS, "utility", "combine")},
        **priors,
        "block_size": blocks.block_size if blocks else None,
        **figures,
    }
    arrays = {"score": problem.score, "index": rule.index}
    arrays |= {f"best_{run}": best for run, best in enumerate(blocks.best if blocks else [])}
    FORMAT.write(path, header, arrays)


def read(path: str | os.PathLike[str]) -> tuple[DecisionRule, dict[str, Any]]:
    """The rule and the figures that `write` was given."""
    with FORMAT.reading(path) as (header, arrays):
        problem, index, blocks = _problem(header, arrays["score"]), arrays["index"], None
        if index.shape != problem.index_shape:
            raise InputError("its index does not fit its limits")
        if header["block_size"] is not None:
            runs = sum(name.startswith("best_") for name in arrays)
            best = [arrays[f"best_{run}"] for run in range(runs)]
            blocks = Blocks(problem, whole_number("block_size", header["block_size"], 1), best)
        figures = {name: header[name] for name in FIGURES}
        for name, x in figures.items():
            if type(x) is not FIGURES[name] or (isinstance(x, float) and not math.isfinite(x)):
                raise InputError(f"its {name} is {x!r}")
        return DecisionRule(problem, index, blocks), figures


def _problem(header: Header, score: np.ndarray) -> Problem:
    """Rebuilds the stored problem, with the same checks as a caller's arguments get."""
    each = [from_rows(np.array(rows)) for rows in header.get("question_priors", [])]
    problem = make_problem(
        **{name: header[name] for name in _LIMITS},
        utility=Utility(lambda *_: score, header["combine"]),
        prior=each or from_rows(np.array(header["prior"])),
    )
    return dataclasses.replace(problem, utility=str(header["utility"]))
