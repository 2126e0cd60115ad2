"""What a batch's outcomes are worth: a score for each question, combined over the batch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from adaroll_solver.errors import InputError, check_name

COMBINATIONS = {"sum": np.add, "min": np.minimum}


@dataclass(frozen=True)
class Utility:
    """What a policy maximises: a score for each question, combined over the batch.

    Attributes:
        score: a function of (successes, failures). It is called once, on arrays, and must return
            finite scores. A 0/0 for a question without rollouts counts as 0.
        combine: "sum" maximises the total of the scores, and "min" maximises the lowest one.
    """

    score: Callable[[np.ndarray, np.ndarray], ArrayLike]
    combine: str = "sum"

    def __post_init__(self) -> None:
        if not callable(self.score):
            raise InputError(f"score must be a function (successes, failures), not {self.score!r}")
        check_name("combine", self.combine, COMBINATIONS)

    def table(self, max_group: int) -> np.ndarray:
        """Tabulates the score by (successes, failures). Groups above `max_group` score 0."""
        successes, failures = np.indices((max_group + 1, max_group + 1))
        try:
            with np.errstate(divide="ignore", invalid="ignore"):
                scores = np.asarray(self.score(successes, failures), np.float64)
        except Exception as error:  # it is the caller's code
            raise InputError(
                f"utility is called on arrays (successes, failures), and failed on them: {error!r}"
            ) from error
        if scores.shape not in ((), successes.shape):
            raise InputError(
                f"utility must give one score for each pair of counts: shape {successes.shape}, "
                f"not {scores.shape}"
            )
        scores = np.where(successes + failures <= max_group, scores, 0.0)
        if np.isnan(scores[0, 0]):  # 0/0: a question without rollouts scores nothing
            scores[0, 0] = 0.0
        if not np.isfinite(scores).all():
            s, f = np.argwhere(~np.isfinite(scores))[0]
            raise InputError(
                f"utility must be finite, but is {scores[s, f]} at {s} successes and {f} failures"
            )
        return scores


def _mixed(s: np.ndarray, f: np.ndarray) -> np.ndarray:
    """Whether the group has a gradient."""
    return (s > 0) & (f > 0)


def _solved(s: np.ndarray, f: np.ndarray) -> np.ndarray:
    return s > 0


def _variance(s: np.ndarray, f: np.ndarray) -> np.ndarray:
    return s * f / (s + f) ** 2


def _advantage(s: np.ndarray, f: np.ndarray) -> np.ndarray:
    """Σ(r − mean)²."""
    return s * f / (s + f)


def _standardised_advantage(s: np.ndarray, f: np.ndarray) -> np.ndarray:
    """Σ(r − mean)² / variance."""
    return (s + f) * _mixed(s, f)


UTILITIES = {
    "mixed": Utility(_mixed),
    "solved": Utility(_solved),
    "sum_variance": Utility(_variance),
    "sum_advantage": Utility(_advantage),
    "sum_advantage_std": Utility(_standardised_advantage),
    "all_solved": Utility(_solved, "min"),
    "min_variance": Utility(_variance, "min"),
    "min_advantage": Utility(_advantage, "min"),
    "min_advantage_std": Utility(_standardised_advantage, "min"),
}
PAPER_NAMES = {
    "U1": "min_variance",
    "U2": "min_advantage",
    "U3": "solved",
    "U4": "all_solved",
    "U5": "sum_variance",
    "U6": "sum_advantage",
}
UTILITY_NAMES = [*UTILITIES, *PAPER_NAMES]


def find_utility(utility: str | Utility) -> Utility:
    """The utility of that name; a `Utility` stands for itself."""
    if isinstance(utility, Utility):
        return utility
    if callable(utility):
        raise InputError("utility must be a name or a Utility: write Utility(function)")
    check_name("utility", utility, UTILITY_NAMES)
    return UTILITIES[PAPER_NAMES.get(utility, utility)]
