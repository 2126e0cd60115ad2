"""Which rollouts teach too little to be worth the update's time."""

import numpy as np

from adaroll_solver.allocation.protocol import Outcomes

# A token's sampled probability can round to 1 while the update still finds a gradient there.
LEAST_SCORE = 0.05
# A rollout whose gradient is below this share of the step's typical one may be skipped.
SMALL_GRADIENT = 0.5
# An outcome is expected if its advantage is below this share of the step's typical one. On pass
# rates like SmolLM2's, about as many rollouts are then trained on as under GRPO.
SMALL_ADVANTAGE = 0.7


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
    return np.minimum(gradients / (SMALL_GRADIENT * _typical(gradients)), 1)


def unless_expected(outcomes: Outcomes, baselines: np.ndarray, surprises: np.ndarray) -> np.ndarray:
    """The `baselines`, except that expected failures, or successes, are compared with each other.

    `surprises` [N] are the advantages that success alone would give. An expected outcome holds a
    small share of the signal, and to skip it at random would multiply its noise. Which are expected
    depends on no reply's text, so each question's gradient keeps its direction.
    """
    sizes, baselines = np.abs(np.nan_to_num(surprises)), baselines.copy()
    if not sizes.any():
        return baselines
    is_expected = sizes < SMALL_ADVANTAGE * _typical(sizes)
    for success in (0, 1):
        alike = is_expected & (outcomes.success == success)
        if len(rewards := outcomes.reward[alike]):
            baselines[alike] = rewards[0] + (rewards - rewards[0]).mean()  # exact if all are equal
    return baselines


def _typical(sizes: np.ndarray) -> float:
    return (sizes**2).sum() / sizes.sum()
