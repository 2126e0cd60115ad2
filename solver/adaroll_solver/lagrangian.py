"""The Bellman recursion for sum utilities, with the shared budget replaced by a price.

At a price λ a rollout, the batch falls apart into single questions on the lattice (s, f, r),
where r = max_group − s − f is what the question may still take:

    V(s, f, r) = max(u(s, f), −λ + p·V(s+1, f, r−1) + (1 − p)·V(s, f+1, r−1))

with no stopping below min_group. The code carries V − u as gain − λ·cost: the expected rise in
score, and the expected number of further rollouts. A state's index, the highest price at which
going on pays, is then the largest gain/cost that any price's stopping rule reaches.
"""

import contextlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_solver.problem import Problem

PRICES = 1024
# A sweep at the current indices is a Newton step towards the true ones, so a few are enough.
MAX_SWEEPS = 8


class Relaxation(NamedTuple):
    indices: np.ndarray  # [M + 1, M + 1], by (successes, failures); holds for s + f < M
    upper_bound: float  # min over λ of λ·N + B·V(0, 0, M)


class _Layer(NamedTuple):
    """The states with the same remaining budget, by successes. Stacked, each field leads with M."""

    drift: jax.Array  # [M + 1], the expected change in score from one rollout
    chance: jax.Array  # [M + 1]
    owed: jax.Array  # [], whether the question is still below min_group


class _Outlook(NamedTuple):
    gain: jax.Array  # [M + 1]
    cost: jax.Array  # [M + 1]


def _backup(price: jax.Array, after: _Outlook, layer: _Layer) -> tuple[_Outlook, jax.Array]:
    """One layer at one price: the best outlook, and gain/cost if the question goes on."""

    def expect(values: jax.Array) -> jax.Array:
        return layer.chance * jnp.roll(values, -1) + (1 - layer.chance) * values

    gain, cost = layer.drift + expect(after.gain), 1 + expect(after.cost)
    goes_on = layer.owed | (gain > price * cost)
    return _Outlook(gain * goes_on, cost * goes_on), gain / cost


@jax.jit
def _sweep(prices: jax.Array, layers: _Layer) -> tuple[jax.Array, jax.Array]:
    """Each state's best gain/cost [M, M + 1], and V − u at the empty state for each price."""

    def step(after: _Outlook, layer: _Layer) -> tuple[_Outlook, jax.Array]:
        outlook, rates = jax.vmap(_backup, in_axes=(0, 0, None))(prices, after, layer)
        return outlook, rates.max(axis=0)

    spent = jnp.zeros((prices.size, layers.drift.shape[1]))
    start, rates = jax.lax.scan(step, _Outlook(spent, spent), layers, reverse=True)
    return rates, start.gain[:, 0] - prices * start.cost[:, 0]


def _on_host() -> contextlib.AbstractContextManager[object]:
    """Prefers the CPU: the recursion is small, and TPUs only emulate float64."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return contextlib.nullcontext()


def relax(problem: Problem) -> Relaxation:
    """Solves the priced problem at every price that matters."""
    size, u = problem.max_group, problem.score
    n, s = np.tril_indices(size)  # every state that may take another rollout
    f = n - s
    drift, chance = np.zeros((2, size, size + 1))
    chance[n, s] = p = problem.chance[s, f]
    drift[n, s] = p * (u[s + 1, f] - u[s, f]) + (1 - p) * (u[s, f + 1] - u[s, f])

    with jax.enable_x64(True), _on_host():
        layers = _Layer(*map(jnp.asarray, (drift, chance, np.arange(size) < problem.min_group)))

        def sweep(prices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rates, surplus = jax.device_get(_sweep(prices, layers))
            return rates[n, s], prices * problem.budget + problem.batch_size * (u[0, 0] + surplus)

        rates = drift[n, s]  # from stopping after one rollout: a lower bound on each index
        for _ in range(MAX_SWEEPS):
            prices = np.quantile(rates, np.linspace(0, 1, PRICES), method="nearest")
            better, bounds = sweep(prices)
            settled = (better <= rates).all()
            rates = np.maximum(rates, better)
            if settled:
                break

        # The bound is convex in the price, so its minimum lies beside the best price tried.
        prices, first = np.unique(prices, return_index=True)
        best = int(bounds[first].argmin())
        beside = prices[max(best - 1, 0) : best + 2]
        _, finer = sweep(np.linspace(beside[0], beside[-1], PRICES))

    index = np.zeros_like(u)
    index[s, f] = rates
    return Relaxation(index, float(min(bounds.min(), finer.min())))
