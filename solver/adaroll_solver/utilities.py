"""What a batch's outcomes are worth: a score for each question, combined over the batch."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Utility:
    """`score(successes, failures)`, called on arrays, and how a batch's scores combine."""

    score: Callable[[np.ndarray, np.ndarray], ArrayLike]
    combine: str = "sum"

    def __post_init__(self) -> None:
        if not callable(self.score):
            raise ValueError(f"score must be a function (successes, failures), not {self.score!r}")
        if self.combine != "sum":
            raise ValueError(f"combine must be 'sum', not {self.combine!r}")

    def table(self, max_group: int) -> np.ndarray:
        """The scores u[s, f] for s + f <= max_group, and 0 beyond."""
        successes, failures = np.indices((max_group + 1, max_group + 1))
        try:
            with np.errstate(divide="ignore", invalid="ignore"):
                scores = np.asarray(self.score(successes, failures), np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"utility is called on arrays (successes, failures), and failed on them: {error}"
            ) from error
        if scores.shape not in ((), successes.shape):
            raise ValueError(
                f"utility must give one score for each pair of counts: shape {successes.shape}, "
                f"not {scores.shape}"
            )
        scores = np.where(successes + failures <= max_group, scores, 0.0)
        if np.isnan(scores[0, 0]):  # 0/0: a question without rollouts scores nothing
            scores[0, 0] = 0.0
        if not np.isfinite(scores).all():
            s, f = np.argwhere(~np.isfinite(scores))[0]
            raise ValueError(
                f"utility must be finite, but is {scores[s, f]} at {s} successes and {f} failures"
            )
        return scores


UTILITIES = {
    "mixed": Utility(lambda s, f: (s > 0) & (f > 0)),  # the group has a gradient
    "solved": Utility(lambda s, f: s > 0),
    "sum_variance": Utility(lambda s, f: s * f / (s + f) ** 2),
    "sum_advantage": Utility(lambda s, f: s * f / (s + f)),  # Σ(r − mean)²
    "sum_advantage_std": Utility(lambda s, f: (s + f) * ((s > 0) & (f > 0))),
}
PAPER_NAMES = {"U3": "solved", "U5": "sum_variance", "U6": "sum_advantage"}


def find_utility(utility: str | Utility) -> Utility:
    """The utility of that name; a `Utility` stands for itself."""
    if isinstance(utility, Utility):
        return utility
    names = [*UTILITIES, *PAPER_NAMES]
    if utility not in names:
        nearest = difflib.get_close_matches(str(utility), names, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"utility must be one of {', '.join(names)}, not {utility!r}.{hint}")
    return UTILITIES[PAPER_NAMES.get(utility, utility)]
