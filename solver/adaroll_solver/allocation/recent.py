"""What a run's recent rollouts say of its task: their length, their rewards and their variety."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from scipy import special

from adaroll_solver.allocation.protocol import Outcomes, State

MEMORY = 512  # a rollout counts 1/e as much once this many more have been seen


def share_kept(outcomes: Outcomes) -> float:
    """Of the earlier sums, after a step."""
    return np.exp(-np.count_nonzero(~np.isnan(outcomes.success)) / MEMORY)


def free_entropies(outcomes: Outcomes) -> np.ndarray:
    """−log π + log p for each success, whose mean is the entropy of a reply that is right.

    A group may be one rollout, so log p is a posterior mean, under a Beta prior that counts as two
    rollouts at the step's pass rate.
    """
    group, won, graded = outcomes.group_id, outcomes.success == 1, ~np.isnan(outcomes.success)
    if outcomes.logprobs is None or not won.any():
        return np.zeros(0)
    successes, attempts = (np.bincount(group, x)[group[won]] for x in (won, graded))
    log_rate = special.digamma(successes + 2 * won[graded].mean()) - special.digamma(attempts + 2)
    entropies = log_rate - outcomes.logprobs[won].sum(axis=1, dtype=float)
    return entropies[np.isfinite(entropies)]


@dataclass(frozen=True)
class Recent:
    """Sums that fade as more rollouts are seen. They are arrays, so a checkpoint can hold them.

    An axis of 2 is for failures and then successes.
    """

    totals: np.ndarray  # [3, 2], of rollouts, of their tokens and of their rewards
    entropy: np.ndarray  # [2], the count and the sum of `free_entropies`

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros((3, 2)), np.zeros(2))

    @classmethod
    def of(cls, state: State) -> Self:
        return cls(*(state[field.name] for field in fields(cls)))

    @property
    def rollout_tokens(self) -> float | None:
        count, tokens = self.totals[:2].sum(axis=1)
        return float(tokens / count) if count else None

    @property
    def free_entropy(self) -> float | None:
        return max(float(self.entropy[1] / self.entropy[0]), 0) if self.entropy[0] else None

    @property
    def mean_rewards(self) -> np.ndarray:
        """[2]. Until there has been a failure or a success, its reward is taken to be 0."""
        count, _, rewards = self.totals
        return rewards / np.where(count > 0, count, 1)

    def after(self, outcomes: Outcomes) -> Self:
        graded = ~np.isnan(outcomes.success)
        won = outcomes.success[graded].astype(int)
        terms = (graded, outcomes.tokens, outcomes.reward)
        totals = np.array([np.bincount(won, x[graded], 2) for x in terms])
        entropies, kept = free_entropies(outcomes), share_kept(outcomes)
        return type(self)(
            kept * self.totals + totals,
            kept * self.entropy + [len(entropies), entropies.sum()],
        )
