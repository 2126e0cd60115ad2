"""Ending a run that cannot learn, so that it is never taken for one that has."""

from typing import Any

from adaroll_jax.base.errors import InputError

_MISSING_RETURN = "Check for a missing `return`: a wrong response needs a number too, such as 0"


class CannotLearn(InputError):
    """No recent step could update the model. To a search over learning rates, that is a result."""


def failure_of(metrics: dict[str, Any]) -> str:
    """Why a step could not update the model; empty if it could."""
    if metrics.get("grading_timeouts") == sum(metrics["group_sizes"]):
        return "the grading of every rollout passed Data.reward_seconds or turn_seconds"
    if metrics.get("ungraded") == sum(metrics["group_sizes"]):
        return f"every rollout was ungraded, since its reward was None. {_MISSING_RETURN}"
    if metrics.get("grad_norm", 0) is None:
        return (
            "the gradient was not finite. Check the weights, the learning rate, and any "
            "advantage or objective of your own"
        )
    return ""


def check_learning(steps: list[dict[str, Any]]) -> None:
    """Refuses if every one of these steps failed, or if None has hidden every failure so far."""
    if steps and all(map(failure_of, steps)):
        cause = failure_of(steps[-1])
    elif steps and steps[0]["step"] == 1 and all(map(_only_successes_were_graded, steps)):
        cause = (
            f"there was no gradient, since a reward was None but for successes. {_MISSING_RETURN}"
        )
    else:
        return
    raise CannotLearn(
        f"The run cannot learn. In steps {steps[0]['step']} to {steps[-1]['step']}, {cause}."
    )


def _only_successes_were_graded(metrics: dict[str, Any]) -> bool:
    return (
        bool(metrics.get("ungraded")) and not metrics["grad_norm"] and not any(metrics["failures"])
    )
