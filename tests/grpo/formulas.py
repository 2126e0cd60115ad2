"""Each advantage and objective as its paper writes it, a group and a rollout at a time."""

import itertools

import numpy as np
import torch


def group_advantages(kind, r):
    n, mean = len(r), r.mean()
    if kind == "kalman":
        x, p, result = 0.0, 1.0, []
        for reward in r:
            p += 1e-5
            gain = p / (p + 1e-2)
            x, p = x + gain * (reward - x), (1 - gain) * p
            result.append((reward - x) / np.sqrt(p))
        return np.array(result)
    if n == 1:
        return np.zeros(1)
    if kind == "multi_scale":
        by_size = []
        for size in range(2, n + 1):
            seen = [[] for _ in r]
            for subgroup in map(list, itertools.combinations(range(n), size)):
                for i in subgroup:
                    seen[i].append((r[i] - r[subgroup].mean()) / (r[subgroup].std() or 1))
            by_size.append(np.mean(seen, axis=1))
        return np.mean(by_size, axis=0)
    mad = np.median(abs(r - np.median(r)))
    return {
        "grpo": (r - mean) / (r.std(ddof=1) + 1e-6),
        "centered": r - mean,
        "rloo": r - [np.delete(r, i).mean() for i in range(n)],
        "maxrl": (r - mean) / np.abs(r).mean() if r.any() else 0 * r,
        "median": (r - np.median(r)) / ((mad or r.std(ddof=1)) + 1e-6),
    }[kind]


def advantages(kind, rewards, group_id, valid):
    result = np.zeros(len(rewards))
    for group in set(group_id[valid]):
        rows = valid & (group_id == group)
        result[rows] = group_advantages(kind, rewards[rows].astype(float))
    return result


def loss(objective, batch, new, reference=None):
    """`new` and `reference` map a valid row to the log-probabilities of its tokens."""
    advantage = advantages(objective.advantage_name, batch.rewards, batch.group_id, batch.valid)
    rows = batch.valid if batch.weights is None else batch.valid & batch.weights
    total = divisor = 0
    for row in np.flatnonzero(rows):
        ratio = (new[row] - torch.tensor(batch.logprobs[row][batch.mask[row]])).exp()
        a, length = advantage[row], len(ratio)
        if objective.name == "tic_grpo":
            losses = -ratio.prod().clamp(max=1.28) * a * torch.ones(length)
        elif objective.name == "cispo":  # the paper's log π, less a constant
            losses = -ratio.detach().clamp(max=5) * a * ratio.log()
        elif objective.name == "gspo":
            ratio = ratio.prod() ** (1 / length)
            losses = -torch.minimum(ratio * a, ratio.clamp(0.9997, 1.0004) * a) * torch.ones(length)
        else:
            highest = 1.28 if objective.name == "dapo" else 1.2
            losses = -torch.minimum(ratio * a, ratio.clamp(0.8, highest) * a)
        if objective.kl:
            gap = reference[row].detach() - new[row]
            losses = losses + objective.kl * (gap.exp() - gap - 1)
        size = (rows & (batch.group_id == batch.group_id[row])).sum()
        weight = 1 / size if objective.weighting == "question" else 1
        own_divisor = {"dapo": 1, "cispo": 1, "dr_grpo": batch.mask.shape[1]}.get(
            objective.name, length
        )
        total = total + weight * losses.sum() / own_divisor
        divisor += weight * (length if objective.name in ("dapo", "cispo") else 1)
    return total / divisor
