"""Users' configs name this module's function, as `adaroll_jax.tasks.grading:grade`."""

from adaroll_jax.tasks.maths.grading import quick_verdict


def grade(response: str, answer: str) -> int:
    """The maths grader without algebra: what it cannot settle at once is wrong."""
    return int(quick_verdict(response, answer) == 1)
