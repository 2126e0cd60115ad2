"""Which rollouts teach too little to be worth the update's time."""

import numpy as np

# A token's sampled probability can round to 1 while the update still finds a gradient there.
LEAST_SCORE = 0.05
# A rollout whose gradient is below this share of the step's typical one may be skipped.
SMALL_GRADIENT = 0.5


def training_chances(advantages: np.ndarray, logprobs: np.ndarray | None) -> np.ndarray:
    """[N]: in proportion to the size g of each rollout's gradient, up to 1.

    A confident success teaches almost nothing, and costs the update as much as any other. With the
    threshold c·Σg²/Σg, skipping adds at most c·Σg² to the variance, and usually far less.
    """
    gradients = np.abs(np.nan_to_num(advantages))
    if logprobs is not None:
        # At the logits, a token of probability π has a squared gradient of 1 to 2 times (1 − π)².
        doubts = np.nan_to_num(np.expm1(logprobs, dtype=float) ** 2, nan=1)
        gradients *= np.sqrt(doubts.sum(axis=1) + LEAST_SCORE**2)
    if not gradients.any():
        return np.ones(len(gradients))
    return np.minimum(gradients * gradients.sum() / (SMALL_GRADIENT * (gradients**2).sum()), 1)
