"""When to give up a question that has only failed, if new questions never run out.

A success ends the question, so its state is f, the failures so far. At a price λ for a token,

    V(f) = max(0, chance(f)·worth(f) − λ·rollout_cost + (1 − chance(f))·V(f + 1)).

The right price is the one at which opening a new question breaks even: V(0) = λ·prompt_cost.

If every success were worth the same, as under the paper's U3, a new question would nearly always
be the better bet. Here a success is worth E[1 − p]^¾, which grows with the failures before it. A
lower power gives up sooner and loses pass@8, and a higher one raises pass@1 more slowly.
"""

import numpy as np

from adaroll_solver.priors import Beta

MOST_ATTEMPTS = 32


def attempts_worth_making(prior: Beta, prompt_cost: float, rollout_cost: float) -> int:
    """The number of failures at which a question is given up, from 1 to `MOST_ATTEMPTS`."""
    chance, after_success = prior.success_chance(*np.indices((2, MOST_ATTEMPTS))).tolist()
    price, limit = 0.0, MOST_ATTEMPTS
    while True:  # each rule's worth for a token is the next price, until that stops rising
        gain = cost = 0.0  # V = gain − price·cost
        for failed in reversed(range(MOST_ATTEMPTS)):
            p, worth = chance[failed], (1 - after_success[failed]) ** 0.75
            gain, cost = p * worth + (1 - p) * gain, rollout_cost + (1 - p) * cost
            if failed and gain <= price * cost:
                gain, cost, limit = 0.0, 0.0, failed
        if (rate := gain / (prompt_cost + cost)) <= price:
            return limit
        price = rate
