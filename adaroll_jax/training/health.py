"""Ending a run that cannot learn, so that it is never taken for one that has."""

from typing import Any

from adaroll_jax.base.errors import InputError

_MISSING_RETURN = "Check for a missing `return`: a wrong response needs a number too, such as 0"


class CannotLearn(InputError):
    """No recent step could update the model. To a search over learning rates, that is a result."""


def failure_of(metrics: dict[str, Any]) -> str:
    """Why a step could not update the model; empty if it could."""
    rollouts = sum(metrics.get("group_sizes", [1]))  # fine-tuning logs no groups
    if metrics.get("grading_timeouts") == rollouts:
        return "the grading of every rollout passed Data.reward_seconds or turn_seconds"
    if metrics.get("failed_agents") == rollouts:
        return "every agent raised, hung, passed a limit or made no call. See the warnings"
    if metrics.get("ungraded") == rollouts and "teacher_kl" not in metrics:
        return f"every rollout was ungraded, since its reward was None. {_MISSING_RETURN}"
    if metrics.get("grad_norm", 0) is None:
        return (
            "the gradient was not finite. Check the weights, the learning rate, and any "
            "advantage or objective of your own"
        )
    return ""


def check_learning(log: list[dict[str, Any]], last: int | None = None) -> None:
    """Refuses if each of the `last` steps failed, or if None has hidden every other value so far.

    The second takes the whole log, since a model that has learnt its task also gets one value.
    Without `last` the log may be very short, so the second also needs that no group was mixed.
    """
    steps = log[-last:] if last else log
    may_be_hidden = any(x.get("ungraded") and x.get("constant_rewards") for x in steps)
    may_be_hidden &= bool(last) or not any(x["mixed_groups"] for x in steps)
    if steps and all(map(failure_of, steps)):
        cause = failure_of(steps[-1])
    elif may_be_hidden and (values := _only_values(log)):
        each = (f"the reward {name!r} returned only {x:g} or None" for name, x in values.items())
        steps, cause = log, f"{' and '.join(each)}. {_MISSING_RETURN}"
    else:
        return
    raise CannotLearn(
        f"The run cannot learn. In steps {steps[0]['step']} to {steps[-1]['step']}, {cause}."
    )


def _only_values(log: list[dict[str, Any]]) -> dict[str, float]:
    """The `constant_rewards` of the whole log; empty if any of them has varied."""
    values: dict[str, float] = {}
    for metrics in log:
        constant = metrics.get("constant_rewards")
        if constant is None or any(values.setdefault(k, x) != x for k, x in constant.items()):
            return {}
    return values
