"""Plans passes of a few shapes, which compute the tokens that later jobs add to their slots."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from adaroll_jax.data.rollout import padded
from adaroll_jax.sampling.prompts import prompts_at_once
from adaroll_jax.sampling.slots.programs import PREFILL_TOKENS, Programs

WIDTHS = (8, 64, PREFILL_TOKENS)


class Piece(NamedTuple):
    """Tokens to add to a slot's cache, from position `at`."""

    slot: int
    at: int
    tokens: list[int]


def in_passes(pieces: list[Piece], programs: Programs) -> Iterator[tuple[np.ndarray, ...]]:
    """Each pass's slots [R], tokens [R, T], positions [R] and counts [R]. Spare rows count 0."""
    while pieces := sorted((x for x in pieces if x.tokens), key=lambda x: -len(x.tokens)):
        # Two narrow passes are cheaper than a wide one that is mostly padding.
        width = next((n for n in WIDTHS if 2 * n >= len(pieces[0].tokens)), WIDTHS[-1])
        # A pass copies its rows' cache, so it takes a small part of the pool.
        most = -(-programs.settings.slots // 4)
        height = prompts_at_once(most, width, PREFILL_TOKENS, programs.devices)
        taken, pieces = pieces[:height], pieces[height:]
        tokens = padded([x.tokens[:width] for x in taken], height, width, np.int32)
        numbers = [(x.slot, x.at, min(len(x.tokens), width)) for x in taken]
        slots, at, count = padded(numbers, height, dtype=np.int32).T
        yield slots, tokens, at, count
        pieces += [Piece(x.slot, x.at + width, x.tokens[width:]) for x in taken]
