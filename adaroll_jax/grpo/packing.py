"""The host's plan for an update: which rollouts share a row, and which prompts a pass.

A row holds one long reply, or short replies to one question end to end. A bundle is a few prompts
of like length, with their rows of one width in micro-batches. The update's memory is that of one
bundle's prompts and one micro-batch, whatever N is.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from adaroll_jax.grpo.experience import Minibatch, Rows
from adaroll_jax.model.attention import LONGEST_MASKED
from adaroll_jax.model.network import Network
from adaroll_jax.model.sharding import row_devices
from adaroll_jax.sampling.prompts import Prompts, bucket, prompts_at_once

MOST_IN_A_ROW = 4
FEW_TOKENS = 256
ROWS_ON_A_CPU, TOKENS_ON_A_CPU = 8, 1024  # of a micro-batch of short rows, and of long ones
# On an accelerator. So many tokens' arithmetic outweighs gathering the weights for them.
MOST_TOKENS, ACTIVATIONS_SHARE = 8192, 0.1


class Bundle(NamedTuple):
    """Shapes: M micro-batches at most, of R rows."""

    prompts: Prompts
    used: np.ndarray  # micro-batches; a value and not a shape, so nothing recompiles
    prompt: np.ndarray  # [M, R], the row's index in `prompts`
    members: np.ndarray  # [M, R, MOST_IN_A_ROW], its rollouts and then −1; [M, R, 1] if it is long


def row_widths(
    prompt_id: np.ndarray, lengths: np.ndarray, limit: int, coarse: bool = False
) -> np.ndarray:
    """[N], the width of each short reply's row: a bucket that holds the longest of them all.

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


def rows_that_fit(network: Network, width: int, prompt: int = 0) -> int:
    """The default micro-batch: as many rows on each device as a share of its memory holds."""
    shape, devices, is_long = network.shape, row_devices(network.mesh), width > LONGEST_MASKED
    if network.on_cpu or not network.memory:
        return max(TOKENS_ON_A_CPU // width, 1) * devices if is_long else ROWS_ON_A_CPU
    # A token's numbers: one layer's with their gradients, any scores, and what each layer keeps.
    inner, scores = shape.activations, 0 if is_long else 12 * shape.heads * (prompt + width)
    numbers = 3 * inner + scores + shape.layers * (shape.hidden_size if network.remat else inner)
    tokens = min(ACTIVATIONS_SHARE * network.memory / numbers / network.dtype.itemsize, MOST_TOKENS)
    rows = max(int(tokens / (width + prompt * is_long)), 1)  # a long row has its prompt in it
    return (rows if is_long else 2 ** int(math.log2(rows))) * devices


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
    limit, is_long = batch.rows.mask.shape[1], lengths > LONGEST_MASKED
    yield from _long_bundles(batch, lengths * is_long, network, micro_batch)

    coarse, devices, lengths = not network.on_cpu, row_devices(network.mesh), lengths * ~is_long
    widths = row_widths(batch.prompt_id, lengths, min(limit, LONGEST_MASKED), coarse)
    if is_long.any():  # the short replies are then a small part of the work, and get one program
        widths[:], coarse = LONGEST_MASKED, True
    for width in np.unique(widths[lengths > 0]).tolist():
        rows = batch.rows.narrowed(width)
        height = micro_batch or rows_that_fit(network, width, batch.prompts.prefix.shape[1])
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


def _long_bundles(
    batch: Minibatch, lengths: np.ndarray, network: Network, micro_batch: int | None
) -> Iterator[tuple[Rows, Bundle]]:
    """The longest go first, and shorter ones fill the last micro-batch of each width."""
    prompts, devices, limit = batch.prompts, row_devices(network.mesh), batch.rows.mask.shape[1]
    waiting = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    while len(waiting):
        widths = [bucket(x, limit, per_doubling=2) for x in lengths[waiting].tolist()]
        width, longest = widths[0], prompts.prefix.shape[1]
        height = min(rows_that_fit(network, width, longest), micro_batch or len(lengths))
        height = math.ceil(height / devices) * devices
        taken, waiting = np.split(waiting, [math.ceil(widths.count(width) / height) * height])
        # A bundle is always padded to its prompts, so it has only a few micro-batches' worth.
        most = min(len(prompts.last_token), (2 if network.on_cpu else 4) * height)
        size = max(prompts_at_once(most, longest, height * width, devices), height)
        asked, rows = batch.prompt_id[taken], batch.rows.narrowed(width)
        taken = taken[np.lexsort((asked, -prompts.prefix_length[asked]))]
        while len(taken):
            asked = batch.prompt_id[taken]
            is_first = np.append(True, asked[1:] != asked[:-1])
            count = int(np.searchsorted(index := is_first.cumsum() - 1, size))
            count = count if count == len(taken) else count // height * height
            placed = list(zip(index[:count].tolist(), taken[:count, None].tolist(), strict=True))
            own = prompts.take(asked[:count][is_first[:count]], size, coarse=True)
            yield rows, _bundle(own, placed, (len(lengths), height, 1), devices)
            taken = taken[count:]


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

    while waiting:
        taken, waiting = waiting[: size - 1], waiting[size - 1 :]
        if waiting:  # the last place goes to the group that leaves the fewest empty rows
            filled = sum(len(rows[question]) for question in taken)
            empty = [-(filled + len(rows[question])) % micro_batch for question in waiting]
            taken.append(waiting.pop(int(np.argmin(empty))))
        placed = [(index, row) for index, question in enumerate(taken) for row in rows[question]]
        own = prompts.take(np.array(taken), size, coarse)
        yield _bundle(own, placed, (len(lengths), micro_batch, MOST_IN_A_ROW), devices)


def _bundle(
    prompts: Prompts, placed: list[tuple[int, list[int]]], shape: tuple[int, int, int], devices: int
) -> Bundle:
    """`placed` is each row's prompt and rollouts. `shape` is the most rows of a bundle and of a
    micro-batch, and the most rollouts of a row.
    """
    most, height, in_a_row = shape
    # With room for one alone, XLA would hoist its pass out of the loop, to race with the prompts'.
    capacity = max(math.ceil(most / height), min(devices, 2)) * height
    prompt, members = np.zeros(capacity, np.int32), np.full((capacity, in_a_row), -1, np.int32)
    for at, (index, row) in enumerate(placed):
        prompt[at], members[at, : len(row)] = index, row
    used = np.array(math.ceil(len(placed) / height), np.int32)
    return Bundle(prompts, used, prompt.reshape(-1, height), members.reshape(-1, height, in_a_row))
