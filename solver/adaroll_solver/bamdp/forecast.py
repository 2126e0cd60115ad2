"""What each utility would gain over plain GRPO, on a model's logged outcomes."""

import bisect
from typing import Any

import numpy as np

from adaroll_solver.bamdp.policy import Policy
from adaroll_solver.priors import Prior

# With fewer attempts, successes / attempts is too often exactly 0 or 1 to stand for a pass rate.
TRUSTED_ATTEMPTS = 32
POSTERIOR_DRAWS = 200_000
LARGEST_MATCH = 2**12  # rollouts a question


def posterior_rates(
    successes: np.ndarray, attempts: np.ndarray, prior: Prior, seed: int
) -> np.ndarray:
    """Equally many draws of each question's pass rate, given its counts."""
    s, f = (np.tile(x, -(-POSTERIOR_DRAWS // len(x))) for x in (successes, attempts - successes))
    return prior.draw(np.random.default_rng(seed), s, f)


def uniform_shares(rates: np.ndarray, batch_size: int, budget: int) -> tuple[float, float]:
    """Plain GRPO's exact shares of groups with a gradient, and with a success."""
    size, larger = divmod(budget, batch_size)
    mixed = solved = 0.0
    for n, share in ((size, 1 - larger / batch_size), (size + 1, larger / batch_size)):
        if n:
            none_right = (1 - rates) ** n
            mixed += share * float((1 - none_right - rates**n).mean())
            solved += share * float((1 - none_right).mean())
    return mixed, solved


def matching_budget(rates: np.ndarray, batch_size: int, mixed: float) -> int | None:
    """The least budget at which plain GRPO gives this share of groups a gradient, if any does."""
    budgets = range(batch_size, batch_size * LARGEST_MATCH + 1)
    at = bisect.bisect_left(budgets, mixed, key=lambda n: uniform_shares(rates, batch_size, n)[0])
    return budgets[at] if at < len(budgets) else None


def forecast(
    policy: Policy, rates: np.ndarray, *, waves: int, batches: int, seed: int
) -> dict[str, Any]:
    """The figures of a `Simulation`. All but `mixed_in_waves` decide one rollout at a time."""
    result = policy.simulate(rates, batches, seed=seed)
    return {
        "method": policy.method,
        "mixed": result.mixed,
        "mixed_error": result.mixed_error,
        "mixed_in_waves": policy.simulate(rates, batches, waves, seed).mixed,
        "solved": result.solved,
        "matching_budget": matching_budget(rates, policy.batch_size, result.mixed),
        "value": result.value,
        "value_error": result.value_error,
        "uniform_value": result.uniform.value,
    }
