"""Expected utilities under the prior, computed and not simulated.

`walk` follows one question through its states (s, f), and gives the distribution of its final size:
an array, by size from 0. A batch's total size is a convolution of such distributions.
"""

import bisect
import math
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from adaroll_solver.bamdp.priorities import NEVER, Priorities
from adaroll_solver.bamdp.problem import Problem


def uniform_value(problem: Problem) -> float:
    """The expected utility when the budget is spread as evenly as possible."""
    sizes = problem.even_sizes()
    groups = [
        (count, *group_outcomes(kind.problem, size))
        for kind in problem.kinds
        for size, count in zip(*np.unique(sizes[kind.questions], return_counts=True), strict=True)
    ]
    if problem.combine == "sum":
        return float(sum(count * (chances @ scores) for count, scores, chances in groups))
    # E[min] = the lowest score + Σ over the gaps between scores of gap · P(every group is above).
    levels = np.unique(np.concatenate([scores for _, scores, _ in groups]))
    above = [((scores > levels[:-1, None]) @ chances) ** n for n, scores, chances in groups]
    return float(levels[0] + np.diff(levels) @ np.prod(above, axis=0))


def index_value(problem: Problem, priorities: Priorities) -> float | None:
    """A sum's expected utility under `priorities`, or None if it is too slow to compute.

    The policy lets a threshold on the wait rise, and at each value takes the questions in turn and
    samples each until its wait is above it. So question j's (n + 1)-th rollout is made if the
    earlier questions' sizes at its threshold, and the later ones' at the threshold before, leave
    room for n + 1. Those sizes are independent of each other and of j's outcomes.
    """
    batch_size, budget = problem.batch_size, problem.budget
    waits = priorities.wait(*np.indices(problem.score.shape))
    thresholds = np.append(-NEVER, _records(waits))

    def totals(threshold: int) -> tuple[int, int]:
        (sizes,) = walk(problem, waits, np.array([threshold])).stops
        return likely_totals(sizes, batch_size)

    # Below these thresholds the budget is sure to last, and above them it is sure to be spent.
    first = max(bisect.bisect_right(thresholds, budget, key=lambda t: totals(t)[1]) - 1, 0)
    last = bisect.bisect_left(thresholds, budget, key=lambda t: totals(t)[0])
    thresholds = thresholds[min(first, last) : last + 1]
    if len(thresholds) > affordable_thresholds(problem):
        return None

    stops, gains = walk(problem, waits, thresholds)
    value = batch_size * (problem.score[0, 0] + gains[0].sum())
    room = budget - 1 - np.arange(problem.max_group + 1)
    for before, after, gain in zip(stops[:-1], stops[1:], np.diff(gains, axis=0), strict=True):
        if gain.any():
            value += gain @ places_with_room(before, after, batch_size, room)
    return float(value)


def _records(waits: np.ndarray) -> np.ndarray:
    """The waits that some path meets as its worst so far. No other threshold changes anything."""
    worst, found = waits[:1, 0], [waits[:1, 0]]  # by successes, along the mildest path
    for n in range(1, len(waits) - 1):
        mildest = np.minimum(np.append(worst, NEVER), np.append(NEVER, worst))
        worst = np.maximum(mildest, waits[np.arange(n + 1), n - np.arange(n + 1)])
        found.append(worst)
    return np.unique(np.concatenate(found))


# A walk visits each state once for each threshold. This many visits take about a second.
AFFORDABLE_VISITS = 100_000_000


class Walk(NamedTuple):
    """Where one question stops and what it gains, under each of several stopping thresholds.

    Each field is [thresholds, M + 1], by the number of rollouts so far.
    """

    stops: np.ndarray  # the chance of stopping there
    gains: np.ndarray  # the expected change in score from the next rollout; 0 on stopped paths


def affordable_thresholds(problem: Problem) -> int:
    return 2 * AFFORDABLE_VISITS // problem.score.size


def walk(problem: Problem, key: np.ndarray, thresholds: np.ndarray) -> Walk:
    """For each threshold, samples a question until key[s, f] is above it, or max_group is spent."""
    stops, gains = np.zeros((2, len(thresholds), problem.max_group + 1))
    mass = np.ones((len(thresholds), 1))
    for n in range(problem.max_group + 1):
        states = _states_of_size(n)
        going = mass * (key[states] <= thresholds[:, None])
        stops[:, n], gains[:, n] = (mass - going).sum(axis=1), going @ problem.drift[states]
        mass = _after_a_rollout(going, problem.chance[states])
    return Walk(stops, gains)


def group_outcomes(problem: Problem, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The score and the chance of 0 to `size` successes in a group of fixed size."""
    mass = np.ones(1)
    for n in range(size):
        mass = _after_a_rollout(mass, problem.chance[_states_of_size(n)])
    return problem.score[_states_of_size(size)], mass


def multinomial(counts: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """The chance that `counts[..., i]` questions have the outcome of chance `chances[i]`."""
    logs = special.xlogy(counts, chances) - special.gammaln(counts + 1)
    return np.exp(logs.sum(axis=-1) + special.gammaln(counts.sum(axis=-1) + 1))


def _states_of_size(n: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(n + 1), n - np.arange(n + 1)


def _after_a_rollout(mass: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """`mass` [..., n + 1] is by successes."""
    after = np.zeros((*mass.shape[:-1], len(chance) + 1))
    after[..., :-1] = mass * (1 - chance)
    after[..., 1:] += mass * chance
    return after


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


def chance_within(sizes: np.ndarray, groups: np.ndarray, budget: int) -> float:
    """P(all the draws exist and total at most `budget`).

    There are `groups` [kinds] draws from each of `sizes` [kinds, M + 1], which may sum to under 1.

    An FFT's error is absolute, and this chance can be 1e-100. So the distribution is first tilted
    by exp(θ·size) until its mean total is the budget, and the tilt is taken out afterwards.
    """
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
