"""Group sizes, priced by cost: another rollout of this question, or another question?

n rollouts of a question carry the signal m = n·E[p(1 − p)]. They share one ∇p, so their worth has
falling returns: u(n) = m/(κ + m). They cost the prompt's tokens once, and a rollout's n times.
"""

import numpy as np

# κ: a rollout's own gradient noise over the noise between questions, scaled by p(1 − p). The larger
# it is, the less a second rollout repeats the first. On SmolLM2, groups of one gained nothing.
DEFAULT_NOISE_RATIO = 4.0
# A generated token's cost, in prompt tokens. It needs logits, and is decoded in small products.
GENERATED_TOKEN_COST = 2.0
LARGEST_VISIT = 32
MOST_SWEEPS = 16


def visit_sizes(
    spread: np.ndarray,
    prompt_tokens: np.ndarray,
    rollout_tokens: float,
    noise_ratio: float,
    largest: int,
) -> np.ndarray:
    """The sizes, from 1 to `largest`, that give these questions the most worth for their cost.

    At a price λ for a token, each question takes the size that maximises u(n) − λ·cost(n). The
    right price is the index of opening another question like these, Σu/Σcost. Solving at that
    ratio again and again (Dinkelbach's method) reaches the optimum in a few sweeps.

    No question goes past the size at which its own worth for its cost is highest: it is better to
    ask it again in a later step, and how often to do that is for the choice of questions to say.
    """
    options = np.arange(1, largest + 1)
    signal = options * spread[:, None]  # [questions, options], where `spread` is E[p(1 − p)]
    value = signal / (noise_ratio + signal)
    cost = options * GENERATED_TOKEN_COST * rollout_tokens
    best = np.zeros(len(spread), np.int64)
    for _ in range(MOST_SWEEPS):
        price = value[np.arange(len(best)), best].sum() / (prompt_tokens + cost[best]).sum()
        earlier, best = best, (value - price * cost).argmax(axis=1)
        if (best == earlier).all():
            break
    own = (value / (prompt_tokens[:, None] + cost)).argmax(axis=1)
    return options[np.minimum(best, own)]
