"""The host's plan for an update: which rollouts share a row, and which prompts a pass.

A row holds completions of one question end to end. A bundle is a few prompts of like length, with
all their rows in micro-batches. The update's memory is that of one bundle's prompts and one
micro-batch, whatever N is.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from adaroll_jax.grpo.experience import Minibatch, Rows
from adaroll_jax.model.network import Network
from adaroll_jax.model.sharding import row_devices
from adaroll_jax.sampling.prompts import Prompts, bucket, prompts_at_once

MOST_IN_A_ROW = 4
FEW_TOKENS = 256
ROWS_ON_A_CPU = 8
# On an accelerator. So many tokens' arithmetic outweighs gathering the weights for them.
MOST_TOKENS, ACTIVATIONS_SHARE = 8192, 0.1


class Bundle(NamedTuple):
    """Shapes: M micro-batches at most, of R rows."""

    prompts: Prompts
    used: np.ndarray  # micro-batches; a value and not a shape, so nothing recompiles
    prompt: np.ndarray  # [M, R], the row's index in `prompts`
    members: np.ndarray  # [M, R, MOST_IN_A_ROW], its rollouts, and then −1


def row_widths(
    prompt_id: np.ndarray, lengths: np.ndarray, limit: int, coarse: bool = False
) -> np.ndarray:
    """[N], the width of each rollout's row: a bucket that holds the longest of them all.

    A group that would leave half or more of its one row empty, as single rollouts often do, gets
    a row of about a half or a quarter of that.
    """
    if coarse:  # one width, which seldom changes
        return np.full(len(lengths), bucket(int(lengths.max()), limit, per_doubling=1))
    widest = bucket(int(lengths.max()), limit, per_doubling=2)
    needed, widths = np.bincount(prompt_id, lengths)[prompt_id], np.full(len(lengths), widest)
    for part in (2, 4):
        if 2 * (narrower := bucket(widest // part, widest, per_doubling=2)) <= widest:
            widths[needed <= narrower] = narrower
    return widths


def rows_that_fit(network: Network, width: int) -> int:
    """The default micro-batch: as many rows on each device as a share of its memory holds."""
    if network.on_cpu or not network.memory:
        return ROWS_ON_A_CPU
    shape = network.shape
    # A token's numbers: one layer's with their gradients, its scores, and what each layer keeps.
    inner = shape.activations
    kept = shape.hidden_size if network.remat else inner
    numbers = 3 * inner + 12 * shape.heads * width + shape.layers * kept
    tokens = min(ACTIVATIONS_SHARE * network.memory / numbers / network.dtype.itemsize, MOST_TOKENS)
    return 2 ** int(math.log2(max(tokens / width, 1))) * row_devices(network.mesh)


def pack_rows(rollouts: list[int], lengths: list[int], width: int) -> list[list[int]]:
    """Longest first, each into the first row that has room."""
    rows: list[list[int]] = []
    free: list[int] = []
    for rollout in sorted(rollouts, key=lambda i: -lengths[i]):
        at = next((i for i, left in enumerate(free) if left >= lengths[rollout]), len(rows))
        if at == len(rows):
            rows.append([])
            free.append(width)
        rows[at].append(rollout)
        free[at] = free[at] - lengths[rollout] if len(rows[at]) < MOST_IN_A_ROW else 0
    return rows


def plan_bundles(
    batch: Minibatch, lengths: np.ndarray, network: Network, micro_batch: int | None
) -> Iterator[tuple[Rows, Bundle]]:
    """Each bundle, with the rows at its width. Sequences whose length [N] is 0 are left out."""
    coarse, devices = not network.on_cpu, row_devices(network.mesh)
    widths = row_widths(batch.prompt_id, lengths, batch.rows.mask.shape[1], coarse)
    for width in np.unique(widths[lengths > 0]).tolist():
        rows, height = batch.rows.narrowed(width), micro_batch or rows_that_fit(network, width)
        for bundle in _bundles_of_width(
            batch.prompts,
            batch.prompt_id,
            lengths * (widths == width),
            width=width,
            micro_batch=min(height, len(lengths)),
            devices=devices,
            coarse=coarse,
        ):
            yield rows, bundle


def _bundles_of_width(
    prompts: Prompts,
    prompt_id: np.ndarray,
    lengths: np.ndarray,
    *,
    width: int,
    micro_batch: int,
    devices: int,
    coarse: bool = False,
) -> Iterator[Bundle]:
    groups: dict[int, list[int]] = {}
    for rollout in np.flatnonzero(lengths).tolist():
        groups.setdefault(int(prompt_id[rollout]), []).append(rollout)
    sizes = lengths.tolist()
    rows = {question: pack_rows(members, sizes, width) for question, members in groups.items()}
    waiting = sorted(rows, key=lambda question: -prompts.prefix_length[question])
    tokens, longest = micro_batch * width, prompts.prefix.shape[1] if coarse else prompts.width()
    # Single rollouts would leave a micro-batch half empty, and a few more prompts cost no memory.
    filling = micro_batch * len(rows) / max(sum(map(len, rows.values())), 1) * longest
    while 1.5 * tokens < filling and tokens < FEW_TOKENS and not coarse:
        tokens *= 2
    size = prompts_at_once(len(prompts.last_token), longest, tokens, devices)
    micro_batch = math.ceil(micro_batch / devices) * devices
    # With room for one alone, XLA would hoist its pass out of the loop, to race with the prompts'.
    capacity = max(math.ceil(len(lengths) / micro_batch), min(devices, 2)) * micro_batch

    while waiting:
        taken, waiting = waiting[: size - 1], waiting[size - 1 :]
        if waiting:  # the last place goes to the group that leaves the fewest empty rows
            filled = sum(len(rows[question]) for question in taken)
            empty = [-(filled + len(rows[question])) % micro_batch for question in waiting]
            taken.append(waiting.pop(int(np.argmin(empty))))
        placed = [(index, row) for index, question in enumerate(taken) for row in rows[question]]
        prompt = np.zeros(capacity, np.int32)
        members = np.full((capacity, MOST_IN_A_ROW), -1, np.int32)
        for at, (index, row) in enumerate(placed):
            prompt[at], members[at, : len(row)] = index, row
        yield Bundle(
            prompts.take(np.array(taken), size, coarse),
            np.array(math.ceil(len(placed) / micro_batch), np.int32),
            prompt.reshape(-1, micro_batch),
            members.reshape(-1, micro_batch, MOST_IN_A_ROW),
        )
