"""A prior that follows the model: refitted to recent groups, and solved again in the background.

The fit to the groups up to step t runs beside step t + 1, and is in force from step t + 2 however
long it takes. The state holds its input, so a resumed run makes the same fit. Nothing depends on
the clock.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from adaroll_solver.allocation.protocol import State
from adaroll_solver.allocation.tally import Tally
from adaroll_solver.bamdp.policy import Policy
from adaroll_solver.fitting import fit_prior
from adaroll_solver.priors import Prior, as_rows, from_rows
from adaroll_solver.question_priors import shared_prior


class FollowingPrior:
    """Refits AdaRoll's prior to the last `window` groups every `every` steps, and solves again."""

    def __init__(
        self, first: Policy, solve: Callable[[Prior], Policy], *, every: int, window: int
    ) -> None:
        self._first, self._solve, self._every, self._window = first, solve, every, window
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="adaroll-refit")
        # These are caches. Both can be rebuilt from the state, so checkpoints leave them out.
        self._policy = first
        self._started: tuple[np.ndarray, Future[Policy]] | None = None

    def init(self) -> State:
        return {
            "prior": _prior_rows(self._first),  # in force
            "steps": np.zeros(1, np.int64),
            "recent": np.zeros((self._window, 2), np.int64),  # each group's successes and attempts
            "fitting": np.zeros((self._window, 2), np.int64),  # all 0 if no fit is under way
        }

    def policy(self, state: State) -> Policy:
        if not np.array_equal(_prior_rows(self._policy), state["prior"]):
            self._policy = self._solve(from_rows(state["prior"]))
        return self._policy

    def update(self, state: State, tally: Tally) -> State:
        prior, steps = state["prior"], state["steps"] + 1
        if state["fitting"].any():
            self._policy = self._refit(state["fitting"], len(prior)).result()
            prior = _prior_rows(self._policy)
        groups = np.column_stack([tally.successes, tally.successes + tally.failures])
        recent = np.concatenate([state["recent"], groups])[-self._window :]
        # A fit needs at least one group with two attempts or more.
        fitting = recent * (steps % self._every == 0) * (recent[:, 1].max() > 1)
        if fitting.any():
            self._refit(fitting, len(prior))
        return {"prior": prior, "steps": steps, "recent": recent, "fitting": fitting}

    def _refit(self, groups: np.ndarray, components: int) -> Future[Policy]:
        def refit() -> Policy:
            return self._solve(fit_prior(groups[:, 0], groups[:, 1], components=components))

        if self._started is None or not np.array_equal(self._started[0], groups):
            self._started = groups, self._worker.submit(refit)
        return self._started[1]


def _prior_rows(policy: Policy) -> np.ndarray:
    return as_rows(shared_prior(policy.prior))
