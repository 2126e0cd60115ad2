"""What stored runs need of earlier releases: the names that have moved, and the old defaults."""

from typing import Any

# A stored config.gin or run.json may hold these, as "module:name".
MOVED_NAMES = {
    "adaroll_jax.tasks.grading:grade": "adaroll_jax.rewards.maths:grade_without_algebra",
    "adaroll_jax.tasks.grading:grade_without_algebra": (
        "adaroll_jax.rewards.maths:grade_without_algebra"
    ),
}

DEFAULTS_VERSION = 2  # which run.json records
# The settings whose defaults have changed since each version, and their values then. A stored run
# keeps its own. None marks a setting whose earlier value is known only from the run's record.
EARLIER_DEFAULTS: dict[int, dict[str, object]] = {
    1: {
        "Allocation.strategy": "adaroll",
        "Allocation.focus": 3.0,
        "Allocation.prior": None,
        "Allocation.refit_every": None,
        "Data.success": None,
        "Data.unfinished_reward": 0.0,
        "Objective.advantage": None,
        "Optimizer.learning_rate": 1e-6,
        "Optimizer.beta1": 0.9,
        "Optimizer.beta2": 0.999,
        "Optimizer.epsilon": 1e-8,
        "WarmStart.learning_rate": 3e-3,
    },
}


def as_they_ran(settings: dict[str, Any], defaults_version: int) -> dict[str, Any]:
    """A setting that the run's release lacked behaved as at its first default."""
    earlier = EARLIER_DEFAULTS.get(defaults_version, {})
    settings = {name: x for name, x in earlier.items() if x is not None} | settings
    rewards = settings.get("Data.reward")
    if defaults_version == 1 and isinstance(rewards, dict) and not settings.get("Data.environment"):
        settings["Data.success"] = settings.get("Data.success") or next(iter(rewards))
    return settings


def current_name(name: str) -> str:
    return MOVED_NAMES.get(name, name)
