"""The verifier that a run uses: the default grader, or a user's function."""

import inspect
import logging
import math
from collections.abc import Callable

import numpy as np

from adaroll_jax.checks import InputError, first_line, import_named, some_of
from adaroll_jax.tasks import grading
from adaroll_jax.tasks.question import Question

logger = logging.getLogger(__name__)

# (response, answer) → 0 or 1, or NaN for a response that could not be graded.
Verifier = Callable[[str, str], float]


def load_verifier(name: str | None, questions: list[Question]) -> Verifier:
    """The function at "module:function", held to its contract; None is the default grader."""
    if name is None:
        if textual := [q.origin for q in questions if not grading.is_number(q.answer)]:
            logger.warning(
                "%d answers are not plain numbers, and only the same text will match them: %s",
                *(len(textual), some_of(textual)),
            )
        return grading.grade
    function = import_named("Data.reward", name)
    try:
        first = next(iter(inspect.signature(function).bind("response", "answer").arguments))
    except (TypeError, ValueError):
        first = None
    if first in (None, "answer"):
        raise InputError(f"Data.reward {name!r} must be a function of (response, answer)")

    def verify(response: str, answer: str) -> float:
        try:
            reward = function(response, answer)
        except Exception as error:
            raise InputError(
                f"Data.reward {name!r} raised {type(error).__name__} ({first_line(error)}) on the "
                f"response {response[:80]!r}. Return None for one that cannot be graded."
            ) from error
        if reward is None:
            return math.nan
        if np.ndim(reward) or reward not in (0, 1):
            raise InputError(f"Data.reward {name!r} must return 0, 1 or None, not {reward!r}")
        return float(reward)

    return verify
