"""What stored runs need of earlier releases: the names that have moved, and the old defaults."""

import json
from typing import Any

# A stored config.gin or run.json may hold these, as "module:name".
MOVED_NAMES = {
    "adaroll_jax.tasks.grading:grade": "adaroll_jax.rewards.maths:grade_without_algebra",
    "adaroll_jax.tasks.grading:grade_without_algebra": (
        "adaroll_jax.rewards.maths:grade_without_algebra"
    ),
}

# run.json records it. Up to version 2, fine-tuning did not follow the optimiser's settings.
DEFAULTS_VERSION = 3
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
_ADAROLL_DEFAULTS = {
    "Allocation.utility": "mixed",
    "Allocation.prior": [0.5, 0.5],
    "Allocation.min_group": 2,
    "Allocation.max_group": None,
    "Allocation.block_size": None,
    "Allocation.refit_every": 0,
    "Allocation.history_discount": 0,
}


def as_they_ran(settings: dict[str, Any], defaults_version: int) -> dict[str, Any]:
    """A setting that the run's release lacked behaved as at its first default."""
    earlier = EARLIER_DEFAULTS.get(defaults_version, {})
    settings = {name: x for name, x in earlier.items() if x is not None} | settings
    rewards = settings.get("Data.reward")
    if defaults_version == 1 and isinstance(rewards, dict) and not settings.get("Data.environment"):
        settings["Data.success"] = settings.get("Data.success") or next(iter(rewards))
    return with_implied_strategy(settings, defaults_version)


def with_implied_strategy(settings: dict[str, Any], defaults_version: int) -> dict[str, Any]:
    """In version 2, a change to one of AdaRoll's own settings turned "auto" into "adaroll"."""
    is_auto = defaults_version == 2 and settings["Allocation.strategy"] == "auto"
    is_implied = is_auto and changed_adaroll_settings(settings)
    return settings | {"Allocation.strategy": "adaroll"} if is_implied else settings


def changed_adaroll_settings(settings: dict[str, Any]) -> list[str]:
    given = json.loads(json.dumps({name: settings[name] for name in _ADAROLL_DEFAULTS}))
    return [name for name, default in _ADAROLL_DEFAULTS.items() if given[name] != default]


def current_name(name: str) -> str:
    return MOVED_NAMES.get(name, name)
