"""AdaRoll: a policy solved ahead of time names each rollout's question."""

import logging
import math
from typing import TYPE_CHECKING

import numpy as np

from adaroll_jax.allocation.following import FollowingPrior
from adaroll_jax.allocation.protocol import AllocatorState, Tally
from adaroll_jax.checks import InputError, as_input_error
from adaroll_jax.config.utility import load_utility
from adaroll_solver import Policy, solve_policy
from adaroll_solver.fitting import MOST_COMPONENTS
from adaroll_solver.priors import Prior, as_rows
from adaroll_solver.solve import METHOD_AT_ANY_SIZE
from adaroll_solver.utilities import find_utility

if TYPE_CHECKING:
    from adaroll_jax.config.allocation import Allocation

logger = logging.getLogger(__name__)


class AdaRoll:
    def __init__(self, settings: "Allocation") -> None:
        self._settings = settings
        self._utility = load_utility("Allocation.utility", settings.utility)
        with as_input_error("Allocation: "):
            self.policy = self._solve(settings.prior)  # the first, if the prior is refitted
        if self.policy.method == "uniform" and not self.policy.exact:
            logger.warning("Groups will be equal: these settings give no better policy.")
        # A rollout that starts before any outcome is known cannot adapt to one.
        self.max_in_flight = math.ceil(settings.budget / settings.waves)
        self._following = None
        if settings.refit_every:
            if len(as_rows(settings.prior)) > MOST_COMPONENTS:
                raise InputError(
                    f"Allocation.prior can mix at most {MOST_COMPONENTS} Betas if it is refitted"
                )
            self._following = FollowingPrior(
                self.policy, self._solve, every=settings.refit_every, window=settings.refit_window
            )

    def init(self, num_questions: int) -> AllocatorState:
        state = self._following.init() if self._following else {}
        if self._settings.history_discount:
            state["history"] = np.zeros((2, num_questions))  # discounted successes and failures
        return state

    def choose(
        self, state: AllocatorState, questions: np.ndarray, tally: Tally, count: int
    ) -> np.ndarray:
        policy = self._following.policy(state) if self._following else self.policy
        history = state["history"][:, questions] if "history" in state else None
        return policy.choose(tally.successes, tally.failures, tally.pending, count, history=history)

    def update(self, state: AllocatorState, questions: np.ndarray, tally: Tally) -> AllocatorState:
        updated = self._following.update(state, tally) if self._following else {}
        if "history" in state:
            updated["history"] = history = state["history"].copy()
            np.add.at(history.T, questions, np.column_stack([tally.successes, tally.failures]))
            history[:, questions] *= self._settings.history_discount
        return updated

    def _solve(self, prior: Prior) -> Policy:
        settings = self._settings
        # An exact table decides only while nothing is in flight, which is seldom so in training.
        unblocked = METHOD_AT_ANY_SIZE[find_utility(self._utility).combine]
        policy = solve_policy(
            settings.batch_size,
            settings.budget,
            utility=self._utility,
            prior=prior,
            min_group=settings.min_group,
            max_group=settings.max_group,
            block_size=settings.block_size,
            method="exact" if settings.block_size else unblocked,
        )
        if settings.history_discount:
            policy.solve_histories()
        return policy
