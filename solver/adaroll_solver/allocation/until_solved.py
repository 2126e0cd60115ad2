"""Until solved: a question is sampled until one rollout is right, and then a new one is opened.

With the advantage reward − baseline, a question that may fail K times has the expected gradient

    Σ (1 − p)^(k − 1) ∇p  =  ∇ Σ pass@k / k,    for k from 1 to K,

which tends to ∇ log p. So the allocation itself gives a hard question its weight.
"""

import math

import numpy as np
from scipy import special

from adaroll_solver import Allocator, Feedback, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation.protocol import OPENED, State
from adaroll_solver.allocation.recent import Recent, share_kept
from adaroll_solver.allocation.sizing import GENERATED_TOKEN_COST
from adaroll_solver.allocation.skipping import training_chances
from adaroll_solver.arguments import whole_number
from adaroll_solver.bamdp.stopping import MOST_ATTEMPTS, attempts_worth_making
from adaroll_solver.priors import Beta, as_rows

# The free entropy, in nats, at which the baseline is half the expected reward.
HALF_TRUST = 4.0

# The priors that are weighed against each other, as (logit of the mean, log of α + β).
_PRIORS = np.mgrid[-7:7:113j, -2:3:21j].reshape(2, -1)
_CHANCES = special.expit(_PRIORS[0]) / (1 + np.arange(MOST_ATTEMPTS)[:, None] / np.exp(_PRIORS[1]))
_LOG_CHANCES = np.log([1 - _CHANCES, _CHANCES])  # [failure or success, failures before it, priors]


class UntilSolved(Allocator):
    """Spends N rollouts on as many questions as they reach, in the order of plain GRPO.

    A question has one rollout in flight at a time. One that is neither solved nor given up when
    the budget ends goes on in the next step, so the budget takes no weight from it.

    Args:
        waves: at most N / waves rollouts are in flight. With more waves, more of a question's
            rollouts fall in one step, where they share the computing of its prompt.
        give_up_after: a fixed K. By default it is solved for at every step.
    """

    gives_baselines = True
    gives_chances = True
    counts_opened = True

    def __init__(
        self, *, batch_size: int, group_size: int, waves: int = 4, give_up_after: int | None = None
    ) -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        self.max_in_flight = math.ceil(self.budget / whole_number("waves", waves, 1))
        if give_up_after is not None:
            whole_number("give_up_after", give_up_after, 1, MOST_ATTEMPTS)
        self._limit = give_up_after

    def init(self, questions: TrainingSet) -> State:
        return {
            **vars(Recent.empty()),
            # Recent failures and successes at unsolved questions, by the failures before them.
            "attempts": np.zeros((2, MOST_ATTEMPTS)),
            OPENED: np.array([questions.asked], np.int64),  # how many of the shuffled order
            "limit": np.ones(1, np.int64),  # K, in this step
            # The questions that go on, and their failures so far, which are 0 past the last.
            "carried": np.zeros(self.budget, np.int64),
            "failures": np.zeros(self.budget, np.int64),
        }

    def plan(self, state: State, questions: TrainingSet, tally: Tally) -> State:
        """Opens all the N groups that could be reached, so prompts can be computed in batches."""
        recent = Recent.of(state)
        limit = self._limit or attempts_worth_making(
            fitted_prior(state),
            float(np.mean(questions.prompt_tokens)),
            GENERATED_TOKEN_COST * (recent.rollout_tokens or questions.rollout_tokens),
        )
        going = (state["failures"] > 0) & (state["failures"] < limit)  # the limit may have fallen
        new = questions.in_order(int(state[OPENED][0]), self.budget - int(going.sum()))
        tally.open(np.append(state["carried"][going], new))
        failures = np.pad(state["failures"][going], (0, len(new)))  # by group
        return state | {"limit": np.array([limit], np.int64), "failures": failures}

    def choose(self, state: State, questions: TrainingSet, tally: Tally, count: int) -> np.ndarray:
        """The oldest groups go first, so a new one starts only if no other wants a rollout."""
        return np.flatnonzero(_goes_on(state, tally))[: min(count, self.budget - tally.sizes.sum())]

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        recent, earlier = Recent.of(state), _failures_before(outcomes, state["failures"])
        prior = fitted_prior(state)
        baselines = _baselines(recent, prior.success_chance(np.zeros(1), earlier))
        first = outcomes.success[earlier == 0] == 1  # an ungraded rollout has not passed
        feedback = Feedback(
            baselines,
            metrics={
                "accuracy": float(first.mean()) if len(first) else None,
                "give_up_after": int(state["limit"][0]),
                "baseline": float(baselines.mean()),
                "prior": as_rows(prior).tolist(),
            },
            chances=training_chances(outcomes.reward - baselines, outcomes.logprobs),
            usual_tokens=recent.rollout_tokens or questions.rollout_tokens,
        )

        failures = state["failures"] + tally.failures
        going = np.flatnonzero(_goes_on(state, tally) & (failures > 0))
        spare = (0, self.budget - len(going))
        return state | {
            **vars(recent.after(outcomes)),
            "attempts": _attempts_after(state["attempts"], outcomes, earlier),
            OPENED: state[OPENED] + np.count_nonzero(tally.sizes[state["failures"] == 0]),
            "carried": np.pad(tally.questions[going], spare),
            "failures": np.pad(failures[going], spare),
        }, feedback


def fitted_prior(state: State) -> Beta:
    """Over the questions' pass rates: the posterior mean among `_PRIORS`."""
    likelihood = np.einsum("of,ofp->p", state["attempts"], _LOG_CHANCES)
    odds, log_strength = (_PRIORS * special.softmax(likelihood)).sum(axis=1)
    return Beta(*np.exp(log_strength) * special.expit([odds, -odds]))


def _attempts_after(attempts: np.ndarray, outcomes: Outcomes, earlier: np.ndarray) -> np.ndarray:
    counted = ~np.isnan(outcomes.success) & (earlier >= 0) & (earlier < MOST_ATTEMPTS)
    new = np.zeros_like(attempts)
    np.add.at(new, (outcomes.success[counted].astype(int), earlier[counted]), 1)
    return share_kept(outcomes) * attempts + new


def _failures_before(outcomes: Outcomes, carried: np.ndarray) -> np.ndarray:
    """[N]: the failures of each rollout's question before it, or −1 if it had been solved."""
    group = outcomes.group_id
    ends = np.array([outcomes.success == 0, outcomes.success == 1])
    before = ends.cumsum(axis=1) - ends
    failures, successes = before - before[:, np.searchsorted(group, group)]
    return np.where(successes > 0, -1, carried[group] + failures)


def _goes_on(state: State, tally: Tally) -> np.ndarray:
    """An ungraded rollout stays pending, and so ends its question."""
    waiting = (tally.successes == 0) & (tally.pending == 0)
    return waiting & (state["failures"] + tally.failures < state["limit"])


def _baselines(recent: Recent, chance: np.ndarray) -> np.ndarray:
    """[N], from earlier steps and each rollout's chance before it began, so they add no bias.

    Where one reply is right, a failure only adds noise and cost, so its advantage is 0. Tokens that
    do not affect the reward add least noise against the expected reward, and without it they lose
    their variety. The free entropy says how many there are.
    """
    entropy, (failure, success) = recent.free_entropy or 0, recent.mean_rewards
    return failure + entropy / (entropy + HALF_TRUST) * chance * (success - failure)
