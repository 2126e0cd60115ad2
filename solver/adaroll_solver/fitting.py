"""A prior fitted to counts by maximum likelihood."""

from typing import Literal, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from adaroll_solver.arguments import numbers, whole_number
from adaroll_solver.errors import InputError
from adaroll_solver.priors import Beta, Prior, from_rows

MOST_COMPONENTS = 8
# The likelihood has no maximum for counts that are all 0, or that vary less than a coin's would.
SHAPE_RANGE = (1e-3, 1e4)
# A mixture's likelihood has local maxima, so the search starts from each of these values of α + β.
STARTING_STRENGTHS = (2.0, 8.0, 32.0)


@overload
def fit_prior(successes: ArrayLike, attempts: ArrayLike, *, components: Literal[1] = 1) -> Beta: ...
@overload
def fit_prior(successes: ArrayLike, attempts: ArrayLike, *, components: int) -> Prior: ...
def fit_prior(successes: ArrayLike, attempts: ArrayLike, *, components: int = 1) -> Prior:
    """Fits a prior over pass rates to counts of outcomes, by maximum likelihood.

    The counts may come from adaptive allocation: a rule that stops on past outcomes does not
    change the beta-binomial likelihood.

    Args:
        successes: the number of successful rollouts of each question.
        attempts: the number of rollouts of each question, or one number for all.
        components: how many Betas to mix, up to 8.

    Returns:
        A `Beta` for one component, and otherwise a `Mixture`.

    Raises:
        ValueError: if the counts are invalid, or no question has two attempts or more.
    """
    from scipy import optimize  # slow to import, and solving needs none of it

    components = whole_number("components", components, 1, MOST_COMPONENTS)
    outcomes, share = _distinct_outcomes(successes, attempts)
    bounds = [(-20, 20)] * components + [tuple(np.log(SHAPE_RANGE))] * 2 * components
    means = (np.arange(components) + 0.5) / components
    fits = [
        optimize.minimize(
            _negative_log_likelihood,
            np.log([np.ones(components), strength * means, strength * (1 - means)]).ravel(),
            args=(*outcomes.T, share),
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            options={"ftol": 1e-13, "gtol": 1e-9, "maxiter": 500},
        )
        for strength in STARTING_STRENGTHS
    ]
    weight, alpha, beta = np.exp(min(fits, key=lambda fit: fit.fun).x.reshape(3, -1))
    hardest_first = np.argsort(alpha / beta)
    return from_rows(np.column_stack([weight / weight.sum(), alpha, beta])[hardest_first])


def _distinct_outcomes(successes: ArrayLike, attempts: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Each (successes, failures) that occurs, and its share of the questions."""
    wins = numbers("successes", successes, whole=True)
    shape = wins.shape if np.iterable(attempts) else ()
    losses = numbers("attempts", attempts, shape=shape, whole=True) - wins
    if losses.min() < 0:
        at = int(losses.argmin())
        raise InputError(
            f"successes must be at most attempts, not {wins[at]} of {(wins + losses)[at]} at [{at}]"
        )
    tried = np.column_stack([wins, losses])[wins + losses > 0]
    if (wins + losses).max() < 2:
        raise InputError(
            "attempts must hold a count above 1: one attempt a question gives the mean pass rate, "
            "and says nothing of how it varies"
        )
    outcomes, times = np.unique(tried, axis=0, return_counts=True)
    return outcomes, times / times.sum()


def _negative_log_likelihood(
    logs: np.ndarray, s: np.ndarray, f: np.ndarray, share: np.ndarray
) -> tuple[float, np.ndarray]:
    """Its mean over questions, and its gradient. `logs` holds the log of each weight, α and β."""
    logit, log_a, log_b = logs.reshape(3, -1, 1)
    log_weight, a, b = special.log_softmax(logit), np.exp(log_a), np.exp(log_b)
    joint = log_weight + special.betaln(a + s, b + f) - special.betaln(a, b)  # [components, counts]
    posterior = special.softmax(joint, axis=0)

    both = special.digamma(a + b) - special.digamma(a + b + s + f)
    slopes = [
        posterior - np.exp(log_weight),
        posterior * a * (special.digamma(a + s) - special.digamma(a) + both),
        posterior * b * (special.digamma(b + f) - special.digamma(b) + both),
    ]
    return -float(special.logsumexp(joint, axis=0) @ share), -(np.array(slopes) @ share).ravel()
