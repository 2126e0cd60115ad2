"""Advantages of flat rollouts in groups of any size: the formulas, and one way to call them."""

from collections.abc import Callable, Hashable
from numbers import Number
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from adaroll_solver.arguments import from_torch, is_torch
from adaroll_solver.errors import InputError, check_name
from adaroll_solver.precision import on_cpu


class Groups(NamedTuple):
    """Each method gives every rollout [N] its own group's figure, over the valid rollouts."""

    group_id: jax.Array  # [N]
    valid: jax.Array  # [N]
    num_groups: int  # B

    def sum(self, values: jax.Array) -> jax.Array:
        kept = jnp.where(self.valid, values, 0)
        return jax.ops.segment_sum(kept, self.group_id, self.num_groups)[self.group_id]

    def max(self, values: jax.Array) -> jax.Array:
        kept = jnp.where(self.valid, values, -jnp.inf)
        return jax.ops.segment_max(kept, self.group_id, self.num_groups)[self.group_id]

    def size(self) -> jax.Array:
        return self.sum(jnp.ones(self.group_id.shape))

    def mean(self, values: jax.Array) -> jax.Array:
        return self.sum(values) / jnp.maximum(self.size(), 1)

    def min(self, values: jax.Array) -> jax.Array:
        return -self.max(-values)

    def median(self, values: jax.Array) -> jax.Array:
        rank, size = self.rank(values), self.size().astype(int)
        low, high = (
            self.max(jnp.where(rank == at, values, -jnp.inf)) for at in ((size - 1) // 2, size // 2)
        )
        return (low + high) / 2

    def rank(self, values: jax.Array | None = None) -> jax.Array:
        """A valid rollout's rank in its group, from 0: by `values`, or else by row."""
        ids = jnp.where(self.valid, self.group_id, self.num_groups)
        order = jnp.lexsort([ids] if values is None else [values, ids])
        return jnp.argsort(order) - jnp.searchsorted(ids[order], ids)

    def largest(self) -> jax.Array:
        """The size of the largest group: one number."""
        return jnp.where(self.valid, self.size(), 0).max(initial=0).astype(int)


Advantage = Callable[[jax.Array, Groups], jax.Array]  # rewards [N] → [N]
EPSILON = 1e-6
KALMAN_DRIFT, KALMAN_NOISE = 1e-5, 1e-2  # Q and R


def centered(rewards: jax.Array, groups: Groups) -> jax.Array:
    """r − mean."""
    # Equal rewards are found by max == min: their float32 mean can differ from them.
    tied = groups.max(rewards) == groups.min(rewards)
    return jnp.where(tied, 0, rewards - groups.mean(rewards))


def standardised(rewards: jax.Array, groups: Groups) -> jax.Array:
    """GRPO's (r − mean) / (std + ε)."""
    return centered(rewards, groups) / (deviation(rewards, groups) + EPSILON)


def leave_one_out(rewards: jax.Array, groups: Groups) -> jax.Array:
    """r − the mean of the others, which is n/(n − 1) · (r − mean)."""
    return centered(rewards, groups) * groups.size() / jnp.maximum(groups.size() - 1, 1)


def max_rl(rewards: jax.Array, groups: Groups) -> jax.Array:
    """(r − mean) / mean |r|. Under a penalty the plain mean can be negative, or nearly 0."""
    mean = groups.mean(jnp.abs(rewards))
    return jnp.where(mean > 0, centered(rewards, groups) / jnp.where(mean > 0, mean, 1), 0)


def median(rewards: jax.Array, groups: Groups) -> jax.Array:
    """MC-GRPO's (r − median) / (MAD + ε). Where the MAD is 0, the std stands in for it.

    With binary rewards it is 0 in every group that is not split evenly.
    """
    distance = rewards - groups.median(rewards)
    mad = groups.median(jnp.abs(distance))
    return distance / (jnp.where(mad > 0, mad, deviation(rewards, groups)) + EPSILON)


def kalman(rewards: jax.Array, groups: Groups) -> jax.Array:
    """KRPO: (r − x)/√P, after a Kalman filter has taken in the group's rows up to this one."""
    rank = groups.rank()

    def observe(turn: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        estimate, variance, result = carry
        gain = (variance + KALMAN_DRIFT) / (variance + KALMAN_DRIFT + KALMAN_NOISE)
        estimate += gain * (groups.sum(jnp.where(rank == turn, rewards, 0)) - estimate)
        variance = gain * KALMAN_NOISE  # (1 − gain)·P, without the cancellation
        now = (rewards - estimate) / jnp.sqrt(variance)
        return estimate, variance, jnp.where(rank == turn, now, result)

    zeros = jnp.zeros_like(rewards)
    return jax.lax.fori_loop(0, groups.largest(), observe, (zeros, jnp.ones(()), zeros))[2]


def multi_scale(rewards: jax.Array, groups: Groups) -> jax.Array:
    """MS-GRPO: the standardised advantage, averaged over subgroups of each size t = 2…n.

    In a subgroup of t with k successes, a success has √((t − k)/k), and k is hypergeometric.
    That needs rewards of two values in a group: any other gives NaN.
    """
    won = rewards == groups.max(rewards)
    n, s = groups.size(), groups.sum(won.astype(rewards.dtype))
    f, k = n - s, groups.rank() + 1.0  # each rollout works out one term of the sum over k

    def log_choose(total: jax.Array, chosen: jax.Array) -> jax.Array:
        return gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1)

    def add_size(t: jax.Array, total: jax.Array) -> jax.Array:
        possible = (k <= s) & (k <= t) & (t - k <= f) & (t <= n)
        ways = log_choose(s - 1, k - 1) + log_choose(f, t - k) - log_choose(n - 1, t - 1.0)
        return total + jnp.where(possible, jnp.exp(ways) * jnp.sqrt((t - k) / k), 0)

    terms = jax.lax.fori_loop(2, groups.largest() + 1, add_size, jnp.zeros_like(rewards))
    winner = groups.sum(terms) / jnp.maximum(n - 1, 1)
    loser = jnp.where(rewards == groups.min(rewards), -winner * s / jnp.maximum(f, 1), jnp.nan)
    return jnp.where(won, winner, loser)


def deviation(rewards: jax.Array, groups: Groups) -> jax.Array:
    """The standard deviation, with n − 1 in the variance."""
    squares = groups.sum(centered(rewards, groups) ** 2)
    return jnp.sqrt(squares / jnp.maximum(groups.size() - 1, 1))


ADVANTAGES: dict[str, Advantage] = {
    "grpo": standardised,
    "centered": centered,
    "rloo": leave_one_out,
    "maxrl": max_rl,
    "median": median,
    "kalman": kalman,
    "multi_scale": multi_scale,
}


def advantages(
    rewards: Any,
    group_id: Any,
    num_groups: int | None = None,
    kind: str | Advantage = "grpo",
    valid: Any = None,
) -> Any:
    """Each rollout's advantage [N] within its group. Under jit, `num_groups` and `kind` are static.

    Args:
        rewards: [N], as a list or a NumPy, torch or JAX array. NaN marks a missing reward.
        group_id: [N], a label for each rollout's group, such as a string or an integer. Only
            "kalman" depends on the order of the rows.
        num_groups: the number of groups, which is needed only under `jax.jit`. If it is given,
            labels that are numbers must be integers from 0 to `num_groups` − 1.
        kind: "grpo", "centered", "rloo", "maxrl", "median", "kalman", "multi_scale", or a JAX
            function of (rewards, groups).
        valid: [N]. A rollout that is not valid, or has no reward, gets 0 and does not affect its
            group.

    Returns:
        A float32 array of the same library as `rewards`, and on its device. A list gives NumPy.
    """
    if not callable(kind):
        check_name("kind", kind, ADVANTAGES)
        kind = ADVANTAGES[kind]
    ids, num_groups = _numbered(group_id, num_groups)
    arguments = (from_torch(rewards), ids, num_groups, kind, from_torch(valid))
    if isinstance(rewards, jax.Array):
        return _in_jax(*arguments)
    with on_cpu():  # the accelerator belongs to the caller's own library
        result = np.array(_in_jax(*arguments), np.float32)
    return rewards.float().new_tensor(result) if is_torch(rewards) else result


def _numbered(group_id: Any, num_groups: int | None) -> tuple[Any, int]:
    """Each rollout's group as a number [N], and a bound on those numbers."""
    if isinstance(group_id, jax.Array) and num_groups is not None:
        return group_id, num_groups
    if isinstance(group_id, jax.core.Tracer):
        raise InputError("num_groups must be given under jit")
    labels = group_id.tolist() if hasattr(group_id, "tolist") else group_id
    if isinstance(labels, str) or not np.iterable(labels):
        raise InputError(f"group_id must have the shape [N] of rewards, not be {labels!r:.60}")
    # Arrays of one element, which is what iterating over a tensor gives, do not hash by value.
    labels = [x.tolist() if hasattr(x, "tolist") else x for x in labels]
    if num_groups is not None and all(isinstance(label, Number) for label in labels):
        return np.array(labels, None if labels else int), num_groups

    numbers: dict[Hashable, int] = {}
    for label in labels:
        if not isinstance(label, Hashable) or label != label:  # NaN equals no other label
            raise InputError(
                f"group_id must have the shape [N], with labels such as strings, not {label!r:.60}"
            )
        numbers.setdefault(label, len(numbers))
    if num_groups is not None and len(numbers) > num_groups:
        raise InputError(f"group_id has {len(numbers)} labels, but num_groups is {num_groups}")
    # N bounds the count of groups, and keeps the compiled shapes the same from step to step.
    return np.array([numbers[label] for label in labels], int), num_groups or len(labels)


def _in_jax(
    rewards: Any, group_id: Any, num_groups: int, formula: Advantage, valid: Any
) -> jax.Array:
    scores, ids = jnp.asarray(rewards, jnp.float32), jnp.asarray(group_id)
    kept = jnp.ones(scores.shape, bool) if valid is None else jnp.asarray(valid, bool)
    if scores.ndim != 1 or not scores.shape == ids.shape == kept.shape:
        raise InputError(
            "rewards, group_id and valid must share one shape [N], "
            f"not {scores.shape}, {ids.shape} and {kept.shape}"
        )
    kept &= ~jnp.isnan(scores)
    stray = kept & ((ids < 0) | (ids >= num_groups))
    if not jnp.issubdtype(ids.dtype, jnp.integer) or _known_to_hold(stray.any()):
        raise InputError(
            f"group_id must hold integers from 0 to num_groups - 1 = {num_groups - 1}. "
            "For other numbers, leave num_groups out."
        )
    result = formula(jnp.where(kept, scores, 0), Groups(ids, kept, num_groups))
    if jnp.shape(result) != scores.shape:
        name = getattr(formula, "__name__", formula)
        raise InputError(f"the advantage {name!r} must give shape [N], not {jnp.shape(result)}")
    result = jnp.where(kept, result, 0)
    if formula is multi_scale and _known_to_hold(jnp.isnan(result).any()):
        raise InputError("rewards must take at most two values in a group for 'multi_scale'")
    return result


def _known_to_hold(condition: jax.Array) -> bool:
    return not isinstance(condition, jax.core.Tracer) and bool(condition)
