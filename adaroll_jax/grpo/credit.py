"""From graded rollouts to each token's advantage, and its weight in the loss."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.data.rollout import Rollout, stacked
from adaroll_jax.grpo.experience import Example, Experience, Shapes
from adaroll_jax.grpo.objective import asked_of
from adaroll_jax.grpo.settings import Objective
from adaroll_jax.model.network import Network
from adaroll_jax.sampling.prompts import round_up
from adaroll_solver import Feedback, Groups, advantages
from adaroll_solver.advantage import ADVANTAGES


class Graded(NamedTuple):
    """N rollouts, and what their allocator says of them. The rest of the N have no reward."""

    group_id: chex.Array  # [N]
    rewards: chex.Array  # [N]; NaN for a rollout that plays no part
    factors: chex.Array  # [N], on the advantage; at 0 a rollout only serves its group's baseline
    baselines: chex.Array | None  # [N], in place of the objective's advantage
    chances: chex.Array | None  # [N], of not being skipped
    draws: chex.Array  # [N], uniform on [0, 1), for skipping
    minibatch: chex.Array  # [N]; −1 for a rollout that is in none
    mask: chex.Array  # [N, T]


class Credit:
    """Called with a step's rollouts, it gives their `Experience`.

    `formula` replaces the objective's advantage. `max_new_tokens` is for the penalty on length.
    A teacher has something to say of every rollout, so with one none is left out.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective,
        formula: Callable[..., jax.Array] | None = None,
        *,
        minibatches: int = 1,
        max_new_tokens: int = 0,
        has_teacher: bool = False,
    ) -> None:
        self._has_teacher = has_teacher
        self._objective, self._minibatches, self._limit = objective, minibatches, max_new_tokens
        self.formula = formula or objective.formula()
        options = network.compiler_options
        self._weigh = jax.jit(self.weigh, static_argnums=(2, 3), compiler_options=options)

    def rewards(self, rollouts: Sequence[Rollout]) -> np.ndarray:
        """What is maximised. DAPO's penalty falls evenly to −1 over the last tokens allowed."""
        rewards, longest = np.array([(x.reward, x.longest_reply) for x in rollouts], float).T
        if margin := self._objective.overlong_tokens:
            rewards -= np.maximum(longest - (self._limit - margin), 0) / margin
            failed = np.array([bool(x.failure) for x in rollouts])  # an agent, which must stay last
            rewards[failed] = np.fmin.reduce(rewards)
        return rewards

    def __call__(
        self, rollouts: Sequence[Rollout], feedback: Feedback, draws: np.ndarray, shapes: Shapes
    ) -> Experience:
        """A group shares one of the `draws`, so that skipping often spares its prompt too."""
        objective, rewards = self._objective, self.rewards(rollouts)
        group_id = np.array([rollout.group for rollout in rollouts])
        # An agent's sequences may together pass the limit on each.
        longest = max(sum(len(x.tokens) for x in rollout.sequences) for rollout in rollouts)
        width = shapes.tokens if longest <= shapes.tokens else round_up(longest)
        mask = stacked(rollouts, "mask", shapes.sequences, width)
        factors = np.ones(len(rollouts)) if feedback.weights is None else np.array(feedback.weights)
        if feedback.usual_tokens and objective.name == "grpo":
            # This cancels the objective's division by each rollout's own length.
            factors *= mask[: len(rollouts)].sum(axis=1) / feedback.usual_tokens
        if objective.mask_cut_off:
            factors *= [not rollout.cut_off for rollout in rollouts]
        if feedback.baselines is None and self.formula is ADVANTAGES["multi_scale"]:
            advantages(rewards, group_id, kind=self.formula)  # under jit it cannot refuse

        # The groups are dealt out in turn. They come in a shuffled order already.
        is_learnt = (~np.isnan(rewards) & (factors != 0)) | self._has_teacher
        rank = np.searchsorted(np.unique(group_id[is_learnt]), group_id)
        minibatch = np.where(is_learnt, rank % self._minibatches, -1)

        def pad(values: Any, fill: float = 0) -> Any:
            more = (0, len(mask) - len(rollouts))
            return values if values is None else np.pad(values, more, constant_values=fill)

        graded = Graded(
            group_id=pad(group_id),
            rewards=pad(rewards, np.nan),
            factors=pad(factors),
            baselines=pad(feedback.baselines),
            chances=pad(feedback.chances),
            draws=pad(draws[group_id]),
            minibatch=pad(minibatch, -1),
            mask=mask,
        )
        asked = _asked_for(self.formula, rollouts, mask)
        advantage, weight = jax.device_get(
            self._weigh(graded, asked, shapes.prompts, shapes.tokens)
        )
        return Experience(_by_sequence(rollouts, minibatch, advantage, weight), shapes)

    def weigh(
        self, graded: Graded, asked: dict[str, Any], num_groups: int, most_tokens: int
    ) -> tuple[jax.Array, jax.Array]:
        """The advantages, [N] or [N, T], and the weights [N, T]."""
        objective, rewards = self._objective, graded.rewards
        baselines, chances = graded.baselines, graded.chances
        groups = Groups(jnp.asarray(graded.group_id), ~jnp.isnan(rewards), num_groups)
        advantage = self.formula(jnp.where(groups.valid, rewards, 0), groups, **asked)
        if baselines is not None:  # in the formula's shape, which a user's surrogate expects
            advantage = _scaled(jnp.ones(advantage.shape), rewards - baselines)

        groups = groups._replace(valid=groups.valid & (graded.factors != 0))
        is_used = groups.valid if advantage.ndim == 1 else groups.valid[:, None] & graded.mask
        advantage = jnp.where(is_used, _scaled(advantage, graded.factors), 0)
        may_skip = objective.skips_rollouts and not self._has_teacher
        if may_skip and (chances is not None or objective.skip_below):
            size = jnp.abs(advantage).reshape(len(rewards), -1).max(axis=1)
            if chances is None:
                chances = jnp.minimum(size / (objective.skip_below * size.max()), 1)
            # Each built-in loss is proportional to the advantage, so its mean is unchanged.
            advantage = _scaled(advantage, jnp.where(graded.draws < chances, 1 / chances, 0))

        # A rollout's weight ends as 1/(B·n) or 1/N. Equal groups make the two the same.
        by_question = baselines is None and objective.weighting == "question"
        shares = groups.valid / jnp.maximum(groups.size(), 1) if by_question else groups.valid * 1.0
        average, weight = objective.rule().average_within(most_tokens), jnp.zeros(graded.mask.shape)
        for number in range(self._minibatches):
            is_in = graded.minibatch == number
            mask = jnp.asarray(graded.mask & is_in[:, None])
            weight = jnp.where(mask, average(mask, shares * is_in), weight)
        return advantage, weight


def _asked_for(
    formula: Callable[..., jax.Array], rollouts: Sequence[Rollout], mask: np.ndarray
) -> dict[str, Any]:
    """What a user's advantage names beside the rewards and the groups, padded as `mask` is."""
    padding = [np.nan] * (len(mask) - len(rollouts))
    offers = {
        "lengths": lambda: mask.sum(axis=1),
        "mask": lambda: mask,
        "tokens": lambda: stacked(rollouts, "tokens", *mask.shape),
        "logprobs": lambda: stacked(rollouts, "logprobs", *mask.shape),
        "rewards_by_name": lambda: {
            name: np.array([x.rewards[name] for x in rollouts] + padding)
            for name in rollouts[0].rewards
        },
    }
    return {name: offers[name]() for name in asked_of(formula, 2, offers)}


def _scaled(advantage: jax.Array, factors: chex.Array) -> jax.Array:
    """Each rollout's by its factor [N]."""
    return (advantage.T * factors).T


def _by_sequence(
    rollouts: Sequence[Rollout], minibatch: np.ndarray, advantage: np.ndarray, weight: np.ndarray
) -> list[list[Example]]:
    """There is always a minibatch, if only an empty one."""
    minibatches: list[list[Example]] = [[] for _ in range(minibatch.max(initial=0) + 1)]
    for at in np.flatnonzero(minibatch >= 0).tolist():
        end = 0
        for sequence in rollouts[at].sequences:
            span = slice(end, end := end + len(sequence.tokens))
            own = advantage[at] if advantage.ndim == 1 else advantage[at, span]
            minibatches[minibatch[at]].append(Example(sequence, own, weight[at, span], at))
    return minibatches
