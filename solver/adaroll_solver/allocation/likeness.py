"""How alike the gradients of two right replies to one question are.

It is 1 if only one reply is right, and near 0 if most of a reply's tokens do not affect its reward.
So it says both how soon a question has nothing more to teach, and how much of a gradient is noise.
"""

import numpy as np

from adaroll_solver.allocation.recent import Recent

KEPT = 0.97  # the share of the measurements that outlasts a step
GUESS_WEIGHT = 4.0  # the guess counts as so many measured replies
HALF_ALIKE = 4.0  # the free entropy, in nats, at which the guess is ½
NATS_A_TOKEN = 0.6  # SmolLM2's, for a trainer that gives no log-probabilities


def likeness(measured: np.ndarray, recent: Recent, rollout_tokens: float) -> float:
    """From the sums that `measure` gives, and from the replies' entropy where those are few."""
    entropy = recent.free_entropy
    if entropy is None:
        entropy = NATS_A_TOKEN * rollout_tokens
    guess = 1 / (1 + (entropy / HALF_ALIKE) ** 2)
    weight, cosines = measured
    return float(np.clip((cosines + GUESS_WEIGHT * guess) / (weight + GUESS_WEIGHT), 0, 1))


def measure(scores: np.ndarray, question: np.ndarray) -> np.ndarray:
    """[2]: how many replies have a sibling, and the sum of their mean cosines with their siblings.

    Within that sum, a reply weighs as much as it does in the gradient's squared length.

    Args:
        scores: [R, D], a projection of each right reply's part of the gradient. A reply whose row
            is 0, or not finite, is left out.
        question: [R], each reply's.
    """
    lengths = np.linalg.norm(scores.astype(float), axis=1)
    known = np.flatnonzero(np.isfinite(lengths) & (lengths > 0))
    _, group, sizes = np.unique(question[known], return_inverse=True, return_counts=True)
    directions, totals = scores[known] / lengths[known, None], np.zeros((len(sizes), len(scores.T)))
    np.add.at(totals, group, directions)
    siblings = sizes[group] - 1
    if not (count := np.count_nonzero(siblings)):
        return np.zeros(2)
    cosines = ((directions * totals[group]).sum(axis=1) - 1) / np.maximum(siblings, 1)
    return count * np.array([1, np.average(cosines, weights=(siblings > 0) * lengths[known] ** 2)])
