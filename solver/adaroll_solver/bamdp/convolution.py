"""The total of many independent group sizes. A distribution is an array, by size from 0."""

import math

import numpy as np
from scipy import fft, special

NEGLIGIBLE = 1e-14  # the chance that is ignored in each tail


def likely_totals(sizes: np.ndarray, groups: int | np.ndarray) -> tuple[int, int]:
    """The range that holds the total of `groups` draws, by Bernstein's inequality.

    With several distributions [kinds, M + 1], `groups` [kinds] counts the draws from each.
    """
    n, tail = np.arange(sizes.shape[-1]), -math.log(NEGLIGIBLE)
    means, jump = sizes @ n, tail * n[-1] / 3
    mean = np.dot(groups, means)
    variance = np.dot(groups, np.vecdot(sizes, (n - means[..., None]) ** 2))
    margin = jump + math.sqrt(jump**2 + 2 * tail * variance)
    low, high = math.floor(mean - margin), math.ceil(mean + margin)
    return max(low, 0), min(high, int(np.sum(groups) * n[-1]))


def chance_within(sizes: np.ndarray, groups: int | np.ndarray, budget: int) -> float:
    """P(all the draws exist and total at most `budget`).

    There are `groups` [kinds] draws from each of `sizes` [kinds, M + 1], which may sum to under 1.

    An FFT's error is absolute, and this chance can be 1e-100. So the distribution is first tilted
    by exp(θ·size) until its mean total is the budget, and the tilt is taken out afterwards.
    """
    sizes, groups = np.atleast_2d(sizes), np.atleast_1d(groups)
    possible = sizes != 0
    if not possible.any(axis=1).all() or groups @ possible.argmax(axis=1) > budget:
        return 0.0
    with np.errstate(divide="ignore"):
        n, logs = np.arange(sizes.shape[1]), np.log(sizes)
    tilts = np.append(0, -np.geomspace(1e-5, 50, 400))
    # Chernoff's bound on the log of the chance. The best tilt is the one that makes it lowest.
    bounds = special.logsumexp(logs + tilts[:, None, None] * n, axis=2) @ groups - tilts * budget
    tilt, bound = tilts[bounds.argmin()], math.exp(bounds.min())
    if bound == 0:
        return 0.0
    tilted = special.softmax(logs + tilt * n, axis=1)
    low, high = likely_totals(tilted, groups)
    length = _length(low, high, sizes)
    spectrum = np.prod(fft.rfft(tilted, length) ** groups[:, None], axis=0)
    chances = np.roll(fft.irfft(spectrum, length), -low)
    slack = np.arange(budget - low, -1, -1)[:length]
    return bound * max(float(chances[: len(slack)] @ np.exp(tilt * slack)), 0.0)


def places_with_room(
    before: np.ndarray, after: np.ndarray, groups: int, room: np.ndarray
) -> np.ndarray:
    """Σ over j < `groups` of P(j draws of `after` + (groups − 1 − j) of `before` ≤ `room`)."""
    (low, high), (other_low, other_high) = (likely_totals(x, groups - 1) for x in (before, after))
    margin = max(high - low, other_high - other_low) // 2  # a blend is no wider than the wider
    low, high = max(min(low, other_low) - margin, 0), max(high, other_high) + margin
    length = _length(low, high, before)
    a, b = fft.rfft(after, length), fft.rfft(before, length)
    # S(m) = Σ a^j·b^(m − 1 − j) by doubling, since (a^m − b^m)/(a − b) is 0/0 where a is near b.
    total, a_power, b_power = np.ones_like(a), a, b
    for bit in f"{groups:b}"[1:]:
        total, a_power, b_power = total * (a_power + b_power), a_power**2, b_power**2
        if bit == "1":
            total, a_power, b_power = total * b + a_power, a_power * a, b_power * b
    at_most = np.append(0, np.roll(fft.irfft(total, length), -low).cumsum())
    return at_most.take(room - low + 1, mode="clip")


def _length(low: int, high: int, sizes: np.ndarray) -> int:
    """Totals are found modulo this, which tells apart all those from `low` to `high`."""
    return fft.next_fast_len(max(high - low + 1, sizes.shape[-1]), real=True)
