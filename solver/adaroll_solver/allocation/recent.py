"""What a run's recent rollouts say of its task: how hard it is, and how freely it is answered."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from scipy import special

from adaroll_solver.allocation.protocol import Outcomes, State
from adaroll_solver.bamdp.stopping import MOST_ATTEMPTS
from adaroll_solver.priors import Beta

MEMORY = 512  # a rollout counts 1/e as much once this many more have been seen

# The priors that are weighed against each other, as (logit of the mean, log of α + β).
_PRIORS = np.mgrid[-7:7:113j, -2:3:21j].reshape(2, -1)
_CHANCES = special.expit(_PRIORS[0]) / (1 + np.arange(MOST_ATTEMPTS)[:, None] / np.exp(_PRIORS[1]))
_LOG_CHANCES = np.log([1 - _CHANCES, _CHANCES])  # [failure or success, failures before it, priors]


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

    attempts: np.ndarray  # [2, MOST_ATTEMPTS], at unsolved questions, by the failures before them
    totals: np.ndarray  # [3, 2], of rollouts, of their tokens and of their rewards
    entropy: np.ndarray  # [2], the count and the sum of `free_entropies`

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros((2, MOST_ATTEMPTS)), np.zeros((3, 2)), np.zeros(2))

    @classmethod
    def of(cls, state: State) -> Self:
        return cls(*(state[field.name] for field in fields(cls)))

    @property
    def prior(self) -> Beta:
        """Over the questions' pass rates: the posterior mean among `_PRIORS`."""
        likelihood = np.einsum("of,ofp->p", self.attempts, _LOG_CHANCES)
        odds, log_strength = (_PRIORS * special.softmax(likelihood)).sum(axis=1)
        return Beta(*np.exp(log_strength) * special.expit([odds, -odds]))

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

    def after(self, outcomes: Outcomes, failures_before: np.ndarray) -> Self:
        """`failures_before` [N] is −1 for a rollout of a question that was already solved."""
        graded = ~np.isnan(outcomes.success)
        won, earlier = outcomes.success[graded].astype(int), failures_before[graded]
        attempts, counted = np.zeros_like(self.attempts), (earlier >= 0) & (earlier < MOST_ATTEMPTS)
        np.add.at(attempts, (won[counted], earlier[counted]), 1)
        terms = (graded, outcomes.tokens, outcomes.reward)
        totals = np.array([np.bincount(won, x[graded], 2) for x in terms])
        entropies, kept = free_entropies(outcomes), np.exp(-len(won) / MEMORY)
        return type(self)(
            kept * self.attempts + attempts,
            kept * self.totals + totals,
            kept * self.entropy + [len(entropies), entropies.sum()],
        )
