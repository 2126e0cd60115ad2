"""The waves of one step, joined into the single batch that TRL trains on."""

from typing import Any, NamedTuple

import numpy as np
import torch
from trl.trainer.utils import pad

from adaroll_solver.errors import InputError

# What pads each of TRL's tensors. None stands for the tokenizer's pad token.
PADDING = {
    "prompt_ids": None,
    "prompt_mask": 0,
    "completion_ids": None,
    "completion_mask": 0,
    "old_per_token_logps": 0,
    "ref_per_token_logps": 0,
    "sampling_per_token_logps": 0,
    "sampling_mask": -1,
    "tool_mask": 1,
}
TOKEN_COUNT = "num_items_in_batch"


class Wave(NamedTuple):
    """Rollouts that TRL sampled and graded together. W counts those of all processes."""

    group_id: np.ndarray  # [W]
    rewards: np.ndarray  # [W, reward functions]
    is_own: np.ndarray  # [W], whether this process sampled the rollout
    batch: dict[str, Any]  # TRL's tensors, for this process's rollouts
    metrics: dict[str, float]  # TRL's figures


def join(waves: list[Wave], pad_token_id: int) -> Wave:
    if len(waves) == 1:
        return waves[0]
    group_id, rewards, is_own, batches, metrics = zip(*waves, strict=True)
    if unknown := set().union(*batches) - {*PADDING, TOKEN_COUNT, "advantages"}:
        raise InputError(
            f"Waves cannot be joined when TRL's batch holds {', '.join(sorted(unknown))}, as it "
            'does for images. Use strategy="curriculum", which samples a step in one wave.'
        )
    return Wave(
        np.concatenate(group_id),
        np.concatenate(rewards),
        np.concatenate(is_own),
        {
            name: _join_tensors(name, [x[name] for x in batches], pad_token_id)
            for name in batches[0]
        },
        {name: _join_metric(name, waves) for name in sorted(set().union(*metrics))},
    )


def _join_tensors(name: str, parts: list[torch.Tensor], pad_token_id: int) -> torch.Tensor:
    if name == TOKEN_COUNT:
        return torch.stack(parts).sum()
    if name == "advantages":
        return torch.cat(parts)
    fill = pad_token_id if PADDING[name] is None else PADDING[name]
    side = "left" if name.startswith("prompt") else "right"
    return pad([row for part in parts for row in part], fill, side)


def _join_metric(name: str, waves: list[Wave]) -> float:
    values, sizes = np.array(
        [(x.metrics[name], len(x.group_id)) for x in waves if name in x.metrics]
    ).T
    if name.startswith("completions/") and name.endswith("terminated_length") and values.any():
        # These are over the rollouts that ended, and TRL gives 0 for a wave in which none did.
        sizes *= [1 - x.metrics["completions/clipped_ratio"] for x in waves]
        values, sizes = values[sizes > 0], sizes[sizes > 0]
    if name.startswith("completions/min_"):
        return float(values.min())
    if name.startswith("completions/max_") or name == "num_tokens":
        return float(values.max())
    return float(np.average(values, weights=sizes))
