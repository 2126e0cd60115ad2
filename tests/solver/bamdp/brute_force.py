"""Plain recursions that share no code with the solver."""

import math
from functools import cache

import numpy as np
from scipy import optimize

SCORES = {
    "mixed": lambda s, f: float(s > 0 and f > 0),
    "solved": lambda s, f: float(s > 0),
    "sum_variance": lambda s, f: s * f / max(s + f, 1) ** 2,
    "sum_advantage": lambda s, f: s * f / max(s + f, 1),
    "sum_advantage_std": lambda s, f: float(s + f if s and f else 0),
}
MINIMA = {
    "all_solved": SCORES["solved"],
    "min_variance": SCORES["sum_variance"],
    "min_advantage": SCORES["sum_advantage"],
    "min_advantage_std": SCORES["sum_advantage_std"],
}
UTILITIES = [*SCORES, *MINIMA]


def worth(utility, state):
    """Of a name, or of a `Utility`."""
    if not isinstance(utility, str):
        return {"sum": sum, "min": min}[utility.combine](utility.score(s, f) for s, f in state)
    if utility in MINIMA:
        return min(MINIMA[utility](s, f) for s, f in state)
    return sum(SCORES[utility](s, f) for s, f in state)


@cache
def likelihood(prior, s, f):
    """Of one order of these outcomes."""
    if hasattr(prior, "weights"):
        return sum(w * likelihood(b, s, f) for w, b in zip(prior.weights, prior.betas, strict=True))

    def rising(x, terms):
        return math.prod(x + i for i in range(terms))

    return rising(prior.alpha, s) * rising(prior.beta, f) / rising(prior.alpha + prior.beta, s + f)


@cache
def chance(prior, s, f):
    return likelihood(prior, s + 1, f) / likelihood(prior, s, f)


def expected_utility(batch_size, budget, utility, prior, allowed):
    """Over every outcome, always taking the best of the questions `allowed(state)`.

    `prior` may be a list, with one for each question.
    """
    priors = prior if isinstance(prior, list) else [prior] * batch_size
    chance_at = cache(lambda j, s, f: chance(priors[j], s, f))

    @cache
    def value(state):
        if sum(map(sum, state)) == budget:
            return worth(utility, state)

        def after(j):
            (s, f), before, rest = state[j], state[:j], state[j + 1 :]
            p = chance_at(j, s, f)
            win, lose = (*before, (s + 1, f), *rest), (*before, (s, f + 1), *rest)
            return p * value(win) + (1 - p) * value(lose)

        return max(map(after, allowed(state)))

    return value(((0, 0),) * batch_size)


def optimum(batch_size, budget, utility, prior, min_group, max_group):
    """Over every order of rollouts, also those that pay min_group last."""

    def allowed(state):
        sizes = list(map(sum, state))
        all_owed = sum(max(min_group - n, 0) for n in sizes) == budget - sum(sizes)
        return [j for j, n in enumerate(sizes) if n < (min_group if all_owed else max_group)]

    return expected_utility(batch_size, budget, utility, prior, allowed)


def value_of_following(policy, utility, prior):
    def allowed(state):
        return policy.choose(*np.array(state).T)

    return expected_utility(policy.batch_size, policy.budget, utility, prior, allowed)


def value_of_equal_groups(batch_size, budget, utility, prior):
    def allowed(state):
        return [min(range(batch_size), key=lambda j: sum(state[j]))]

    return expected_utility(batch_size, budget, utility, prior, allowed)


def sizes_by_stepping(policy, outcomes, count):
    """Asks `choose` for `count` rollouts at a time."""
    successes, failures = np.zeros((2, policy.batch_size), int)
    while len(wave := policy.choose(successes, failures, count=count)):
        for j in wave:
            (successes if outcomes[j][successes[j] + failures[j]] else failures)[j] += 1
    return successes + failures


def priced_values(utility, prior, min_group, max_group, price):
    """One question's (value, value of going on), each a function of (s, f)."""
    score = SCORES[utility]

    @cache
    def going_on(s, f):
        p = chance(prior, s, f)
        return -price + p * value(s + 1, f) + (1 - p) * value(s, f + 1)

    def value(s, f):
        if s + f < min_group:
            return going_on(s, f)
        return score(s, f) if s + f == max_group else max(score(s, f), going_on(s, f))

    return value, going_on


def index(utility, prior, max_group, successes, failures):
    """The highest price at which one more rollout pays. Its profit falls with the price."""

    def profit(price):
        _, going_on = priced_values(utility, prior, 0, max_group, price)
        return going_on(successes, failures) - SCORES[utility](successes, failures)

    return optimize.brentq(profit, -50, 50)
