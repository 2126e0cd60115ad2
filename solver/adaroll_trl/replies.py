"""The lengths and log-probabilities of a step's replies, gathered from all processes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from trl import GRPOTrainer


class Replies(NamedTuple):
    """As in `Outcomes`, but in the order of sampling. A failure's `logprobs` may be NaN."""

    tokens: np.ndarray  # [N]
    logprobs: np.ndarray | None  # [N, T]


def measure(
    trainer: GRPOTrainer, batch: dict[str, Any], is_own: np.ndarray, won: np.ndarray
) -> Replies:
    """`batch` holds the rollouts that `is_own` [N] marks. `won` [N] marks the step's successes."""
    sampled = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
    logprobs = batch.get("sampling_per_token_logps", batch.get("old_per_token_logps"))
    if logprobs is None:
        logprobs = _logprobs_of_successes(trainer, batch, won[is_own])
    logprobs = torch.where(sampled, logprobs.float(), 0)
    # mask_truncated_completions hides whole replies, which must not pass for short, certain ones.
    hidden = ~sampled.any(dim=1)
    logprobs[hidden] = torch.nan
    written = batch["completion_ids"] != trainer._tokenizer.pad_token_id
    tokens = torch.where(hidden[:, None], written, sampled).sum(dim=1, keepdim=True)

    table = logprobs.new_zeros(len(is_own), 1 + logprobs.shape[1])
    table[is_own] = torch.cat([tokens, logprobs], dim=1)
    table = trainer.accelerator.pad_across_processes(table, dim=1)
    whole = trainer.accelerator.reduce(table, "sum").numpy(force=True)
    return Replies(whole[:, 0], whole[:, 1:])


@torch.no_grad()
def _logprobs_of_successes(
    trainer: GRPOTrainer, batch: dict[str, Any], won: np.ndarray
) -> torch.Tensor:
    result = torch.full_like(batch["completion_ids"], torch.nan, dtype=torch.float32)
    # A sharded model needs the same number of passes in every process.
    count = int(trainer.accelerator.gather(result.new_tensor([won.sum()])).max())
    if not count:
        return result
    rows = np.argsort(~won, kind="stable")[:count]
    ids, mask = (
        torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], dim=1)[rows]
        for name in ("ids", "mask")
    )
    trainer.model.eval()  # dropout would draw random numbers, and so change later rollouts
    try:
        result[rows] = trainer._get_per_token_logps_and_entropies(
            trainer.model, ids, mask, result.shape[1], trainer.args.per_device_train_batch_size
        )[0].float()
    finally:
        trainer.model.train()
    result[~won] = torch.nan  # those that only filled a pass depend on the number of processes
    return result
