"""Group sizes, priced by cost: another rollout of this question, or another question?

n rollouts of a question carry the signal m = n·E[p(1 − p)]. They share one ∇p, so their worth has
falling returns: u(n) = m/(κ + m). They cost the prompt's tokens once, and a rollout's n times.
"""

import numpy as np

# At p = ½, where m = n/4, this says that a rollout's own noise is 4κ times that between questions.
KAPPA = 0.25
# A generated token's cost, in prompt tokens. It needs logits, and is decoded in small products.
GENERATED_TOKEN_COST = 2.0
LARGEST_VISIT = 32
MOST_SWEEPS = 16


def worth(spread: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """u(n), from `spread` = E[p(1 − p)]."""
    return sizes * spread / (KAPPA + sizes * spread)


def visit_sizes(
    spread: np.ndarray,
    prompt_tokens: np.ndarray,
    rollout_tokens: float,
    largest: int = LARGEST_VISIT,
) -> np.ndarray:
    """The sizes, from 1 to `largest`, that give these questions the most worth for their cost.

    At a price λ for a token, each question takes the size that maximises u(n) − λ·cost(n). The
    right price is the index of opening another question like these, Σu/Σcost. Solving at that
    ratio again and again (Dinkelbach's method) reaches the optimum in a few sweeps.
    """
    options = np.arange(1, largest + 1)
    value = worth(spread[:, None], options)  # [questions, options]
    cost = options * GENERATED_TOKEN_COST * rollout_tokens
    best = np.zeros(len(spread), np.int64)
    for _ in range(MOST_SWEEPS):
        price = value[np.arange(len(best)), best].sum() / (prompt_tokens + cost[best]).sum()
        earlier, best = best, (value - price * cost).argmax(axis=1)
        if (best == earlier).all():
            break
    return options[best]
