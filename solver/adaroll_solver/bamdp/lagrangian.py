"""The Bellman recursion for sum utilities, with the shared budget replaced by a price.

At a price λ a rollout, the batch falls apart into single questions on the lattice (s, f, r),
where r = max_group − s − f is what the question may still take:

    V(s, f, r) = max(u(s, f), −λ + p·V(s+1, f, r−1) + (1 − p)·V(s, f+1, r−1))

with no stopping below min_group. The code carries V − u as gain − λ·cost: the expected rise in
score, and the expected number of further rollouts. A state's index, the highest price at which
going on pays, is then the largest gain/cost that any price's stopping rule reaches.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_solver.bamdp import expectation
from adaroll_solver.bamdp.problem import Problem
from adaroll_solver.precision import in_float64

PRICES = 1024
PRICES_AT_ONCE = 64  # few enough that a layer stays in the processor's cache
# A sweep at the current indices is a Newton step towards the true ones, so a few are enough.
MAX_SWEEPS = 8
# The bound looks at this many rollouts of each question, and so at B²/2 tallies of them. In a
# larger batch the tally hardly varies, and there is little to gain.
OPENING = 2
LARGEST_OPENED_BATCH = 256


class _Layer(NamedTuple):
    """The states with the same remaining budget, by successes. Stacked, each field leads with M."""

    drift: jax.Array  # [M + 1], the expected change in score from one rollout
    chance: jax.Array  # [M + 1]
    owed: jax.Array  # [], whether the question is still below min_group


class _Outlook(NamedTuple):
    gain: jax.Array  # [M + 1]
    cost: jax.Array  # [M + 1]


def priced_backup(price: jax.Array, after: _Outlook, layer: _Layer) -> tuple[_Outlook, jax.Array]:
    """One layer at one price: the best outlook, and gain/cost if the question goes on."""

    def expect(values: jax.Array) -> jax.Array:
        return layer.chance * jnp.roll(values, -1) + (1 - layer.chance) * values

    gain, cost = layer.drift + expect(after.gain), 1 + expect(after.cost)
    goes_on = layer.owed | (gain > price * cost)
    return _Outlook(gain * goes_on, cost * goes_on), gain / cost


@jax.jit
def _sweep(prices: jax.Array, layers: _Layer) -> tuple[jax.Array, jax.Array]:
    """Each state's best gain/cost [M, M + 1], and V − u [M, prices, successes up to OPENING]."""

    def step(after: _Outlook, layer: _Layer) -> tuple[_Outlook, tuple[jax.Array, jax.Array]]:
        outlook, rates = jax.vmap(priced_backup, in_axes=(0, 0, None))(prices, after, layer)
        gain, cost = (x[:, : OPENING + 1] for x in outlook)
        return outlook, (rates.max(axis=0), gain - prices[:, None] * cost)

    spent = jnp.zeros((prices.size, layers.drift.shape[1]))
    return jax.lax.scan(step, _Outlook(spent, spent), layers, reverse=True)[1]


def _solve_at(problem: Problem, prices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `_sweep`. Most utilities have few distinct indices, and each price is solved only once."""
    distinct, place = np.unique(prices, return_inverse=True)
    chunks = np.pad(distinct, (0, -len(distinct) % PRICES_AT_ONCE), "edge")
    size = problem.max_group
    n, s = np.tril_indices(size)
    drift, chance = np.zeros((2, size, size + 1))
    drift[n, s], chance[n, s] = problem.drift[s, n - s], problem.chance[s, n - s]
    with in_float64():
        layers = _Layer(*map(jnp.asarray, (drift, chance, np.arange(size) < problem.min_group)))
        solved = [_sweep(chunk, layers) for chunk in chunks.reshape(-1, PRICES_AT_ONCE)]
        rates, values = zip(*jax.device_get(solved), strict=True)
    return np.max(rates, axis=0), np.concatenate(values, axis=1)[:, place]


def _spread(indices: np.ndarray) -> np.ndarray:
    return np.quantile(indices, np.linspace(0, 1, PRICES), method="nearest")


def index(problem: Problem) -> np.ndarray:
    """[M + 1, M + 1], by (successes, failures); holds for s + f < M."""
    n, s = np.tril_indices(problem.max_group)
    rates = problem.drift[s, n - s]  # from stopping after one rollout: a lower bound on each index
    for _ in range(MAX_SWEEPS):
        better = _solve_at(problem, _spread(rates))[0][n, s]
        if (better <= rates).all():
            break
        rates = np.maximum(rates, better)
    indices = np.zeros_like(problem.score)
    indices[s, n - s] = rates
    return indices


def bound(problem: Problem, indices: np.ndarray) -> float:
    """E[min over λ of λ·(N − k·B) + Σ V], given each question's first k ≤ `OPENING` outcomes.

    With k = 0 this is the plain λ·N + B·V(0, 0, M). But every policy draws the first min_group
    rollouts of every question, and loses nothing by drawing them first. So the price may be chosen
    after seeing them, which tightens the bound. With a prior for each question, k is 0.
    """
    batch_size, kinds = problem.batch_size, problem.kinds
    opens = problem.shares_prior and batch_size <= LARGEST_OPENED_BATCH
    k = min(OPENING, problem.min_group) if opens else 0
    scores, chances = expectation.group_outcomes(kinds[0].problem, k)
    counts, weights = _tallies(batch_size, chances)

    def bounds(prices: np.ndarray) -> np.ndarray:  # [tallies, prices]
        values = scores + sum(
            len(kind.questions) / batch_size * _solve_at(kind.problem, prices)[1][k, :, : k + 1]
            for kind in kinds
        )
        return counts @ (values + prices[:, None] * (problem.budget / batch_size - k)).T

    # Each bound is convex in the price and bends only at an index.
    prices = _spread(indices[..., problem.size < problem.max_group])
    coarse = bounds(prices)
    distinct, first = np.unique(prices, return_index=True)
    best = int((weights @ coarse)[first].argmin())
    beside = distinct[max(best - 1, 0) : best + 2]
    lowest = coarse.min(axis=1)
    finer = bounds(np.linspace(beside[0], beside[-1], PRICES))
    return float(weights @ np.minimum(lowest, finer.min(axis=1)))


def _tallies(questions: int, chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every way to share the questions among the outcomes [ways, outcomes], and its chance."""
    if len(chances) == 1:
        return np.array([[questions]]), np.ones(1)
    places = range(questions + 1)
    cuts = np.array(list(itertools.combinations_with_replacement(places, len(chances) - 1)))
    counts = np.diff(cuts, prepend=0, append=questions)
    return counts, expectation.multinomial(counts, chances)
