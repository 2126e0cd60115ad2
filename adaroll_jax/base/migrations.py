"""What stored runs need of earlier releases: the names that have moved, and the old defaults."""

# A stored config.gin or run.json may hold these, as "module:name".
MOVED_NAMES = {
    "adaroll_jax.tasks.grading:grade": "adaroll_jax.rewards.maths:grade_without_algebra",
    "adaroll_jax.tasks.grading:grade_without_algebra": (
        "adaroll_jax.rewards.maths:grade_without_algebra"
    ),
}

DEFAULTS_VERSION = 2  # which run.json records
# The settings whose defaults have changed since each version, and their values then. A stored run
# keeps its own. None marks a setting that only the presets of that version changed.
EARLIER_DEFAULTS: dict[int, dict[str, object]] = {
    1: {
        "Allocation.strategy": "adaroll",
        "Allocation.focus": 3.0,
        "Allocation.prior": None,
        "Allocation.refit_every": None,
    },
}


def current_name(name: str) -> str:
    return MOVED_NAMES.get(name, name)
