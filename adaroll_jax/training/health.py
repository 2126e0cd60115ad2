"""Ending a run that cannot learn, so that it is never taken for one that has."""

from typing import Any

from adaroll_jax.base.errors import InputError


class CannotLearn(InputError):
    """No recent step could update the model. To a search over learning rates, that is a result."""


def failure_of(metrics: dict[str, Any]) -> str:
    """Why a step could not update the model; empty if it could."""
    if metrics.get("ungraded") == sum(metrics["group_sizes"]):
        if metrics.get("grading_timeouts"):
            return (
                "every rollout was ungraded, and rewards passed Data.reward_seconds or turn_seconds"
            )
        return "every rollout was ungraded, since its reward was None"
    if metrics.get("grad_norm", 0) is None:
        return (
            "the gradient was not finite. Check the weights, the learning rate, and any "
            "advantage or objective of your own"
        )
    return ""


def check_learning(steps: list[dict[str, Any]]) -> None:
    """Refuses if every one of these steps failed."""
    if steps and all(map(failure_of, steps)):
        raise CannotLearn(
            f"The run cannot learn. In steps {steps[0]['step']} to {steps[-1]['step']}, "
            f"{failure_of(steps[-1])}."
        )
