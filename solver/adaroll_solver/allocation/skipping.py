"""Which rollouts teach too little to be worth the update's time."""

import numpy as np

from adaroll_solver.allocation.protocol import Outcomes

# A token's sampled probability can round to 1 while the update still finds a gradient there.
LEAST_SCORE = 0.05
# A rollout whose gradient is below this share of the step's typical one may be skipped.
SMALL_GRADIENT = 0.5
# An advantage below this share of the step's typical one is dropped. On pass rates like SmolLM2's,
# the update then has about as many rollouts as GRPO's.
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


def unless_expected(outcomes: Outcomes, baselines: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The `baselines`, but an outcome that they all but foresaw has no advantage.

    If a question's successes, or its failures, have a small mean advantage, they are compared only
    with each other, as in a group of GRPO's that is all right or all wrong. That depends on no
    reply's text, so the question's gradient keeps its direction. It costs their small share of the
    signal, where skipping them at random would multiply their noise.
    """
    advantages = np.nan_to_num((outcomes.reward - baselines) * weights)
    if not advantages.any():
        return baselines
    is_graded = ~np.isnan(outcomes.reward)
    alike = 2 * outcomes.group_id + (outcomes.success == 1)

    def mean(values: np.ndarray) -> np.ndarray:
        counts = np.maximum(np.bincount(alike, is_graded), 1)
        return (np.bincount(alike, np.nan_to_num(values)) / counts)[alike]

    is_small = np.abs(mean(advantages)) < SMALL_ADVANTAGE * _typical(np.abs(advantages))
    return np.where(is_small & is_graded, mean(outcomes.reward), baselines)


def _typical(sizes: np.ndarray) -> float:
    return (sizes**2).sum() / sizes.sum()
