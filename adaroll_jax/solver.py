"""The solver's names that this package exports. lazy_loader reaches only its own modules."""

from adaroll_solver import (  # noqa: F401
    Allocator,
    AutoAllocation,
    Beta,
    Curriculum,
    Feedback,
    Groups,
    Mixture,
    Outcomes,
    Policy,
    Sampled,
    Simulation,
    Tally,
    TrainingSet,
    Utility,
    fit_prior,
    load_policy,
    solve_policy,
)
