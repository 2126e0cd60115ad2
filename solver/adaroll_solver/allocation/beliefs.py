"""A belief about each question's pass rate and mean reward, carried from step to step.

A question's belief is Beta(m·k + s, (1 − m)·k + f). The prior has mean m and strength k. The
successes s and failures f are multiplied by exp(−fade) at each step, so the belief goes back to
the prior as the policy moves. m, k and the fade are fitted as the run goes, by how well they
predict each new outcome: an extended Kalman filter over (logit m, log k, log fade).
"""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from adaroll_solver.allocation.protocol import Outcomes, State
from adaroll_solver.priors import Beta

# Each new rollout multiplies its question's counts by this. A question that is sometimes solved
# changes fastest and is asked most, so its belief rests on about 1/(1 − DISCOUNT) recent rollouts.
DISCOUNT = 0.9
# For (logit m, log k, log fade): the spread of the first guess, and of their drift in a step.
FIRST_SPREAD, DRIFT = np.array([2.0, 0.7, 1.0]), np.array([0.1, 0.05, 0.05])
MEAN_RANGE, STRENGTH_RANGE, FASTEST_FADE = (1e-3, 1 - 1e-3), (0.2, 20.0), 0.2
LONGEST_HALF_LIFE = 16  # of a question's counts, in rollouts for each question of the set
EVERY_QUESTION = slice(None)


class Counts(NamedTuple):
    """Sums over graded rollouts, which fading makes fractional."""

    attempts: np.ndarray
    successes: np.ndarray
    rewards: np.ndarray


class Expected(NamedTuple):
    """For each rollout [N], given every outcome but its own."""

    reward: np.ndarray
    success: np.ndarray


@dataclass(frozen=True)
class Beliefs:
    """An estimate of every question's pass rate and mean reward.

    The fields are arrays, so that a checkpoint can hold them. Q is the number of questions.
    """

    counts: np.ndarray  # [3, Q], the `Counts` as they stood after each question's last visit
    visited: np.ndarray  # [Q], the step of that visit; 0 if there has been none
    fit: np.ndarray  # [3], (logit m, log k, log fade)
    covariance: np.ndarray  # [3, 3], of `fit`
    slowest_fade: np.ndarray  # [1]
    reward_gap: np.ndarray  # [1], by how much the latest successes' reward was above 1

    @classmethod
    def initial(cls, num_questions: int, slowest_fade: float) -> Self:
        """Beta(½, ½) for every question."""
        slowest_fade = min(slowest_fade, FASTEST_FADE)
        return cls(
            np.zeros((3, num_questions)),
            np.zeros(num_questions, np.int64),
            np.array([0, 0, np.log(slowest_fade)]),
            np.diag(FIRST_SPREAD**2),
            np.array([slowest_fade]),
            np.zeros(1),
        )

    @classmethod
    def for_run(cls, num_questions: int, budget: int) -> Self:
        return cls.initial(num_questions, np.log(2) / (LONGEST_HALF_LIFE * num_questions / budget))

    @classmethod
    def of(cls, state: State) -> Self:
        return cls(*(state[field.name] for field in fields(cls)))

    @property
    def prior(self) -> Beta:
        return Beta(self.mean * self.strength, (1 - self.mean) * self.strength)

    @property
    def mean(self) -> float:
        return float(special.expit(self.fit[0]))

    @property
    def strength(self) -> float:
        return float(np.exp(self.fit[1]))

    @property
    def fade(self) -> float:
        return float(np.exp(self.fit[2]))

    def posterior(
        self, step: int, questions: np.ndarray | slice = EVERY_QUESTION
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the strength α + β of each question's Beta at `step`."""
        # In place: with a million questions, new arrays cost more than the arithmetic.
        mean = np.subtract(self.visited[questions], step, dtype=float)
        mean *= self.fade
        kept = np.exp(mean, out=mean)
        strength = kept * self.counts[0, questions]
        strength += self.strength
        mean *= self.counts[1, questions]
        mean += self.mean * self.strength
        mean /= strength
        return mean, strength

    def expected(self, step: int, questions: np.ndarray, outcomes: Outcomes) -> Expected:
        """Each rollout's expected reward, and its chance of success.

        `questions` has a distinct question for each group. Group sizes must have been fixed before
        sampling: a sibling that was drawn because of an outcome would give that outcome away.
        """
        group, graded = outcomes.group_id, ~np.isnan(outcomes.success)
        earlier, (new, own) = self.faded(questions, step), _new_counts(questions, outcomes)
        siblings = np.array(new)[:, group] - own
        known = Counts(*(np.array(earlier)[:, group] + siblings))

        # The model may have changed faster than the prior. The other groups' prediction errors
        # estimate that shift, and each baseline adds it in proportion to its reliance on the prior.
        share = self.strength / (self.strength + earlier.attempts + new.attempts)
        surprise = share * (new.rewards - new.attempts * self._mean_reward(earlier, 0))
        weight = share * new.attempts * self.strength / (self.strength + earlier.attempts)
        prior = self._prior_rewards(new, outcomes)
        shift = (_of_others(surprise) - prior * _of_others(weight)) / (_of_others(weight) + 1)
        leaning = self.strength / (self.strength + known.attempts)
        reward = self._mean_reward(known, prior[group]) + leaning * shift[group]
        success = (self.mean * self.strength + known.successes) / (self.strength + known.attempts)
        return Expected(np.where(graded, reward, np.nan), success)

    def _prior_rewards(self, new: Counts, outcomes: Outcomes) -> np.ndarray:
        """For each group, the prior's pass rate in the units of the other groups' rewards."""
        won = np.where(outcomes.success == 1, outcomes.reward, 0)
        won = np.bincount(outcomes.group_id, won, len(new.attempts))
        successes, failures = _of_others(new.successes), _of_others(new.attempts - new.successes)
        failure = _of_others(new.rewards - won) / np.maximum(failures, 1)
        earlier = 1 + self.reward_gap if self.counts[1].any() else failure
        success = np.where(successes > 0, _of_others(won) / np.maximum(successes, 1), earlier)
        return failure + self.mean * (success - failure)

    def observe(self, step: int, questions: np.ndarray, outcomes: Outcomes) -> Self:
        """The beliefs after a step's outcomes."""
        graded = ~np.isnan(outcomes.success)
        if not graded.any():
            return self
        earlier, (new, own) = self.faded(questions, step), _new_counts(questions, outcomes)
        counts, visited = self.counts.copy(), self.visited.copy()
        heard = new.attempts > 0
        counts[:, questions[heard]] = (np.array(earlier) * DISCOUNT**new.attempts + new)[:, heard]
        visited[questions[heard]] = step

        # Each outcome is predicted from those before it in its group, which makes the group's
        # likelihood exact. Predicted from all its siblings, it would say little about the prior.
        group, own = outcomes.group_id[graded], own[:, graded]
        before = own.cumsum(axis=1) - own
        before -= before[:, np.searchsorted(group, group)]
        fit, covariance = self._refit(
            Counts(*np.array(earlier)[:, group]),
            Counts(*before),
            step - self.visited[questions[group]],
            outcomes.success[graded],
        )
        won = outcomes.reward[outcomes.success == 1]
        gap = np.array([won.mean() - 1], float) if len(won) else self.reward_gap
        return type(self)(counts, visited, fit, covariance, self.slowest_fade, gap)

    def faded(self, questions: np.ndarray, step: int) -> Counts:
        kept = np.exp(self.fade * (self.visited[questions] - step))
        return Counts(*(self.counts[:, questions] * kept))

    def _mean_reward(self, counts: Counts, prior: np.ndarray | float) -> np.ndarray:
        return (prior * self.strength + counts.rewards) / (self.strength + counts.attempts)

    def _refit(
        self, earlier: Counts, siblings: Counts, age: np.ndarray, success: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """One step of the filter. The arguments have an entry for each graded rollout."""
        m, k = self.mean, self.strength
        total = k + earlier.attempts + siblings.attempts
        chance = (m * k + earlier.successes + siblings.successes) / total
        slopes = [  # of `chance`, by each entry of `fit`
            m * (1 - m) * k / total,
            (m - chance) * k / total,
            (chance * earlier.attempts - earlier.successes) * self.fade * age / total,
        ]
        weighted = slopes / (chance * (1 - chance))
        precision = np.linalg.inv(self.covariance + np.diag(DRIFT**2))
        covariance = np.linalg.inv(precision + np.einsum("in,jn->ij", weighted, slopes))
        move = np.einsum("ij,jn,n->i", covariance, weighted, success - chance)
        limits = [
            special.logit(MEAN_RANGE),
            np.log(STRENGTH_RANGE),
            np.log([self.slowest_fade[0], FASTEST_FADE]),
        ]
        return np.clip(self.fit + np.clip(move, -2, 2), *np.transpose(limits)), covariance


def _of_others(values: np.ndarray) -> np.ndarray:
    return values.sum() - values


def _new_counts(questions: np.ndarray, outcomes: Outcomes) -> tuple[Counts, np.ndarray]:
    """This step's counts for each group, and for each rollout [3, N] (0 if it is ungraded)."""
    graded = ~np.isnan(outcomes.success)
    own = np.where(graded, [graded, outcomes.success, outcomes.reward], 0)
    groups = np.array([np.bincount(outcomes.group_id, x, len(questions)) for x in own])
    return Counts(*groups), own
