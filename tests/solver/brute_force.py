"""Plain recursions that share no code with the solver."""

from functools import cache

import numpy as np

SCORES = {
    "mixed": lambda s, f: float(s > 0 and f > 0),
    "solved": lambda s, f: float(s > 0),
    "sum_variance": lambda s, f: s * f / max(s + f, 1) ** 2,
    "sum_advantage": lambda s, f: s * f / max(s + f, 1),
    "sum_advantage_std": lambda s, f: float(s + f if s and f else 0),
}


def chance(prior, s, f):
    return (prior.alpha + s) / (prior.alpha + prior.beta + s + f)


def expected_utility(batch_size, budget, utility, prior, allowed):
    """Over every outcome, always taking the best of the questions `allowed(state)`."""

    @cache
    def value(state):
        if sum(map(sum, state)) == budget:
            return sum(SCORES[utility](s, f) for s, f in state)

        def after(j):
            (s, f), before, rest = state[j], state[:j], state[j + 1 :]
            p = chance(prior, s, f)
            win, lose = ((*before, new, *rest) for new in ((s + 1, f), (s, f + 1)))
            return p * value(win) + (1 - p) * value(lose)

        return max(map(after, allowed(state)))

    return value(((0, 0),) * batch_size)


def optimum(batch_size, budget, utility, prior, min_group, max_group):
    def allowed(state):
        owed = [j for j, counts in enumerate(state) if sum(counts) < min_group]
        return owed[:1] or [j for j, counts in enumerate(state) if sum(counts) < max_group]

    return expected_utility(batch_size, budget, utility, prior, allowed)


def value_of_following(policy, utility, prior):
    def allowed(state):
        return policy.choose(*np.array(state).T)

    return expected_utility(policy.batch_size, policy.budget, utility, prior, allowed)


def index(utility, prior, max_group, successes, failures):
    """The highest price at which one more rollout pays, by bisection."""
    score = SCORES[utility]

    def pays(price):
        @cache
        def going_on(s, f):
            p = chance(prior, s, f)
            return -price + p * value(s + 1, f) + (1 - p) * value(s, f + 1)

        def value(s, f):
            return score(s, f) if s + f == max_group else max(score(s, f), going_on(s, f))

        return going_on(successes, failures) > score(successes, failures)

    low, high = -50.0, 50.0
    for _ in range(45):
        middle = (low + high) / 2
        low, high = (middle, high) if pays(middle) else (low, middle)
    return low
