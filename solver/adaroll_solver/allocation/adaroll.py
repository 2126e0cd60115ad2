"""The paper's allocator: a policy solved ahead of time names each rollout's question."""

import functools
import math

import numpy as np

from adaroll_solver.allocation.following import FollowingPrior
from adaroll_solver.allocation.protocol import Feedback, Outcomes, State
from adaroll_solver.allocation.tally import Tally
from adaroll_solver.allocation.training_set import TrainingSet
from adaroll_solver.allocation.uniform import Uniform
from adaroll_solver.arguments import whole_number
from adaroll_solver.bamdp.policy import Policy
from adaroll_solver.bamdp.solve import DEFAULT_PRIOR, METHOD_AT_ANY_SIZE, solve_policy
from adaroll_solver.bamdp.utilities import Utility, find_utility
from adaroll_solver.fitting import MOST_COMPONENTS
from adaroll_solver.priors import Prior, as_rows
from adaroll_solver.question_priors import SharedPrior, shared_prior


class AdaRoll(Uniform):
    """Asks the B questions that plain GRPO would, and divides N among them as outcomes arrive."""

    def __init__(
        self,
        *,
        batch_size: int,
        group_size: int,
        min_group: int = 2,
        max_group: int | None = None,
        utility: str | Utility = "mixed",
        prior: SharedPrior = DEFAULT_PRIOR,
        waves: int = 4,
        block_size: int | None = None,
        refit_every: int = 0,
        refit_window: int = 1024,
        history_discount: float = 0.0,
    ) -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        prior = shared_prior(prior)  # each step has other questions
        waves = whole_number("waves", waves, 1)
        refit_every = whole_number("refit_every", refit_every, 0)
        refit_window = whole_number("refit_window", refit_window, 1)
        # Solve exactly only on request: an exact table applies only while no rollout is in
        # flight, which is rare in training.
        method = "exact" if block_size else METHOD_AT_ANY_SIZE[find_utility(utility).combine]
        self._solve_for = functools.partial(
            solve_policy,
            batch_size,
            self.budget,
            utility=utility,
            min_group=min_group,
            max_group=max_group,
            block_size=block_size,
            method=method,
        )
        self._history_discount = history_discount
        self.policy = self._solve(prior)  # with refitting, later policies replace this one
        # Limit the rollouts in flight, so that later ones are chosen after outcomes are known.
        self.max_in_flight = math.ceil(self.budget / waves)
        self._following = None
        if refit_every:
            if len(as_rows(prior)) > MOST_COMPONENTS:
                raise ValueError(f"prior can mix at most {MOST_COMPONENTS} Betas if it is refitted")
            self._following = FollowingPrior(
                self.policy, self._solve, every=refit_every, window=refit_window
            )

    def init(self, questions: TrainingSet) -> State:
        state = self._following.init() if self._following else {}
        if self._history_discount:
            state["history"] = np.zeros((2, questions.size))  # discounted successes and failures
        return state

    def choose(self, state: State, questions: TrainingSet, tally: Tally, count: int) -> np.ndarray:
        policy = self._following.policy(state) if self._following else self.policy
        history = state["history"][:, tally.questions] if "history" in state else None
        return policy.choose(tally.successes, tally.failures, tally.pending, count, history=history)

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        updated = self._following.update(state, tally) if self._following else {}
        if "history" in state:
            updated["history"] = history = state["history"].copy()
            counts = np.column_stack([tally.successes, tally.failures])
            np.add.at(history.T, tally.questions, counts)
            history[:, tally.questions] *= self._history_discount
        metrics = {"prior": state["prior"].tolist()} if self._following else {}
        return updated, Feedback(metrics=metrics)

    def _solve(self, prior: Prior) -> Policy:
        policy = self._solve_for(prior=prior)
        if self._history_discount:
            policy.solve_histories()
        return policy
