"""The maths grader, as a reward and as a plain function."""

import functools
import math
from collections.abc import Sequence

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.maths.verdict import Formulas, quick_grade
from adaroll_jax.maths.workers import Workers
from adaroll_jax.rewards.protocol import Grade, Pending, TrainerState, ready
from adaroll_jax.rewards.settings import RewardSettings


class MathsGrader:
    """Whether an answer needs algebra depends on the text alone, and never on the clock."""

    takes_batches = blocks = False

    def __init__(self, settings: RewardSettings) -> None:
        self.workers = Workers(settings.grading_workers, settings.grading_seconds)
        self._strict = settings.strict_grading

    def start(self, rollouts: Sequence[Rollout], state: TrainerState) -> list[Pending]:
        return list(map(self._compare, rollouts))

    def _compare(self, rollout: Rollout) -> Pending:
        """An answer that passes the deadline is wrong."""
        question = rollout.question
        if not (question.answer or question.needs_answer):
            return ready(Grade(math.nan))
        # Where a reply is cut off, its last number is only where it had got to.
        is_cut_off = not (rollout.stopped or question.may_be_scraps)
        strict = self._strict or question.asks_for_a_mark or is_cut_off
        text = "<think>" * rollout.in_thinking + rollout.answer
        each = [
            self.settle(quick_grade(text, answer, strict, scraps=question.may_be_scraps))
            for answer in (question.answer, *question.other_answers)
        ]
        return Pending(lambda: max(x.wait() for x in each), any(x.needs_algebra for x in each))

    def settle(self, found: int | Formulas) -> Pending:
        """Finishes what `quick_grade` began."""
        if not isinstance(found, Formulas):
            return ready(Grade(float(found)))
        equal = self.workers.submit(found)
        return Pending(
            lambda: Grade(float(equal.result() or 0), equal.result() is None), needs_algebra=True
        )


def grade(response: str, answer: str, *, strict: bool = False) -> int:
    """Gives 1 if the final answer of `response` equals `answer`, and otherwise 0.

    This is the maths grader. Any thread may call it, and it can be one of a run's rewards.
    With `strict`, only a marked answer counts: one in a box or answer tags, or after "####",
    "Answer:" or "the answer is".
    """
    if not isinstance(response, str) or not isinstance(answer, str):
        raise InputError(
            f"response and answer must be text, not {response!r:.40} and {answer!r:.40}"
        )
    return int(_grader_for_calls().settle(quick_grade(response, answer, strict)).wait().value)


def grade_without_algebra(response: str, answer: str) -> int:
    """The maths grader without algebra: what it cannot settle at once is wrong."""
    return int(quick_grade(response, answer) == 1)


@functools.cache
def _grader_for_calls() -> MathsGrader:
    """Its workers take seconds to start, and remember nothing. A run has a grader of its own."""
    return MathsGrader(RewardSettings())
