"""How many rollouts an open question gets in the next step, if new questions never run out.

A *visit* is the steps for which a question stays open. Its state is its n rollouts so far, and the
successes and failures (s, f) behind its belief, which include those of earlier visits.

Against the belief's mean m, k more rollouts are expected to teach

    Σ (r − m)²  =  k·v·(1 − 1/(α + β + s + f + k)),    where v = E[p(1 − p)].

A part of a question's gradient is its own, so a visit that has taught I is worth u = I/(1 + ρ·I).
At a price λ for a token, with the prompt computed again in each step,

    V(n, s, f) = max(0, max over k of Δu − λ·(prompt + k·rollout) + E V(n + k, s', f')).

A new question must take a first step. The right price is the one at which that breaks even.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_solver.precision import in_float64
from adaroll_solver.priors import Beta, Mixture

LONGEST_VISIT = 16  # rollouts
SIZES = np.array([1, 2, 3, 4, 6, 8])  # of a group in one step
MOST_COUNTED = 16  # a longer record is scaled down to this many outcomes
SWEEPS = 3  # each is a Newton step towards the price

_COUNTS = np.indices((MOST_COUNTED + SIZES[-1] + 1,) * 2)  # the lattice of (s, f)


class Costs(NamedTuple):
    """Of a step's group, in one unit."""

    prompt: float
    rollout: float


class _Lattice(NamedTuple):
    """Each array is [S, F]."""

    chance: jax.Array  # that the next rollout succeeds
    strength: jax.Array  # α + β + s + f
    new_questions: jax.Array  # how many of them start here


def group_sizes(
    prior: Beta, counts: np.ndarray, spent: np.ndarray, saturation: float, costs: Costs
) -> np.ndarray:
    """[V]: each visit's rollouts in the next step. With 0 it ends.

    Args:
        prior: over the questions' pass rates.
        counts: [2, V], each question's successes and failures.
        spent: [V], the visit's rollouts so far. Those with none stand for all new questions.
        saturation: ρ.
        costs: of a group.
    """
    # With its mirror image, the prior treats a pass rate of p as it does 1 − p. A rule that
    # favoured hard questions would favour wrongly labelled ones, and so copy their labels.
    mirrored = Mixture([1, 1], [prior, Beta(prior.beta, prior.alpha)])
    fitted = counts * MOST_COUNTED / np.maximum(counts.sum(axis=0), MOST_COUNTED)
    successes, failures = np.rint(fitted).astype(int)
    new_questions = np.zeros(_COUNTS.shape[1:])
    np.add.at(new_questions, (successes, failures), spent == 0)
    strength = prior.alpha + prior.beta + _COUNTS.sum(axis=0)
    with in_float64():
        arrays = (mirrored.success_chance(*_COUNTS), strength, new_questions)
        lattice = _Lattice(*map(jnp.asarray, arrays))
        table = np.asarray(_solve(lattice, float(saturation), Costs(*map(float, costs))))
    has_room = spent < LONGEST_VISIT
    return has_room * table[spent * has_room, successes, failures]


@jax.jit
def _solve(lattice: _Lattice, saturation: float, costs: Costs) -> jax.Array:
    """The sizes [n, S, F]. Each rule's worth for a token is the next price."""

    def sweep(price: jax.Array) -> tuple[jax.Array, jax.Array]:
        backup: Any = partial(_backup, lattice, saturation, costs, price)
        ended = jnp.zeros((SIZES[-1], 2, *lattice.chance.shape))
        _, (sizes, outlooks) = jax.lax.scan(backup, ended, jnp.arange(LONGEST_VISIT), reverse=True)
        return worth_for_cost(outlooks[0]), sizes

    def worth_for_cost(outlook: jax.Array) -> jax.Array:
        worth, cost = (outlook * lattice.new_questions).sum(axis=(1, 2))
        return worth / cost

    one_step = jax.vmap(partial(_step, lattice, saturation, costs, 0))(jnp.asarray(SIZES))
    first_price = jax.vmap(worth_for_cost)(one_step).max()
    return jax.lax.scan(lambda price, _: sweep(price), first_price, length=SWEEPS)[1][-1]


def _backup(
    lattice: _Lattice,
    saturation: float,
    costs: Costs,
    price: jax.Array,
    later: jax.Array,
    spent: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """An outlook [2, S, F] is the worth and the cost that are still to come.

    `later[k − 1]` is the outlook that is expected after k more rollouts.
    """
    steps = jax.vmap(partial(_step, lattice, saturation, costs, spent))(jnp.asarray(SIZES))
    outlooks = steps + later[SIZES - 1]  # [sizes, 2, S, F]
    fits = spent + SIZES[:, None, None] <= LONGEST_VISIT
    values = jnp.where(fits, outlooks[:, 0] - price * outlooks[:, 1], -jnp.inf)
    best, goes_on = values.argmax(axis=0), (values.max(axis=0) > 0) | (spent == 0)
    outlook = goes_on * jnp.take_along_axis(outlooks, best[None, None], axis=0)
    after = jnp.concatenate([outlook, later[:-1]])
    expected = lattice.chance * _next(after, -2) + (1 - lattice.chance) * _next(after, -1)
    return expected, (goes_on * jnp.asarray(SIZES)[best], outlook[0])


def _step(
    lattice: _Lattice, saturation: float, costs: Costs, spent: jax.Array | int, size: jax.Array
) -> jax.Array:
    """[2, S, F]: the worth and the cost of one group."""
    spread = lattice.chance * (1 - _next(lattice.chance, -2))  # v
    before = spent * spread
    after = before + size * spread * (1 - 1 / (lattice.strength + size))
    worth = after / (1 + saturation * after) - before / (1 + saturation * before)
    return jnp.stack([worth, jnp.full_like(worth, costs.prompt + size * costs.rollout)])


def _next(values: jax.Array, axis: int) -> jax.Array:
    """Those after one more success (axis −2) or failure (−1). The lattice's edge repeats."""
    size = values.shape[axis]
    return jnp.take(values, np.minimum(np.arange(size) + 1, size - 1), axis=axis, mode="clip")
