"""The verifier that a run uses: the maths grader, or a user's function."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np

from adaroll_jax.checks import InputError, first_line, import_named
from adaroll_jax.tasks.maths.grading import Formulas, quick_verdict
from adaroll_jax.tasks.maths.workers import Workers
from adaroll_jax.tasks.settings import Data

# 0 or 1, or NaN for a response that could not be graded; or one of those to come.
Verdict = float | Future[float]
Verifier = Callable[[str, str], Verdict]  # of (response, answer)


class MathsGrader:
    """Whether a verdict comes at once depends on the text alone, and never on the clock."""

    def __init__(self, settings: Data) -> None:
        self.workers = Workers(settings.grading_workers, settings.grading_seconds)

    def __call__(self, response: str, answer: str) -> Verdict:
        verdict = quick_verdict(response, answer)
        return self.workers.submit(verdict) if isinstance(verdict, Formulas) else float(verdict)


def settled(verdict: Verdict) -> float:
    """Waits for it if need be."""
    return verdict.result() if isinstance(verdict, Future) else verdict


def timeouts(verifier: Verifier) -> int:
    """How many answers it has scored 0 for passing the deadline."""
    return verifier.workers.timeouts if isinstance(verifier, MathsGrader) else 0


@contextlib.contextmanager
def closing(verifier: Verifier) -> Iterator[None]:
    """Ends its worker processes, if it has any, however the block ends."""
    try:
        yield
    finally:
        if isinstance(verifier, MathsGrader):
            verifier.workers.close()


def grade(response: str, answer: str) -> int:
    """1 if the final answer of `response` equals `answer`, else 0. Any thread may call it."""
    if not isinstance(response, str) or not isinstance(answer, str):
        raise InputError(
            f"response and answer must be text, not {response!r:.40} and {answer!r:.40}"
        )
    return int(settled(_shared_grader()(response, answer)))


@functools.cache
def _shared_grader() -> MathsGrader:
    return MathsGrader(Data())


def make_verifier(settings: Data) -> Verifier:
    return MathsGrader(settings) if settings.reward is None else _users_reward(settings.reward)


def _users_reward(name: str) -> Verifier:
    """The function at "module:function", held to its contract."""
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
