"""The paper's allocator: a policy solved ahead of time names each rollout's question."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from adaroll_solver.allocation.protocol import Feedback, Outcomes, State, Tally, TrainingSet
from adaroll_solver.allocation.uniform import Uniform
from adaroll_solver.arguments import whole_number
from adaroll_solver.bamdp.policy import Policy
from adaroll_solver.bamdp.solve import DEFAULT_PRIOR, METHOD_AT_ANY_SIZE, solve_policy
from adaroll_solver.bamdp.utilities import Utility, find_utility
from adaroll_solver.errors import InputError
from adaroll_solver.fitting import MOST_COMPONENTS, fit_prior
from adaroll_solver.priors import Prior, SharedPrior, as_rows, from_rows, shared_prior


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

        def solve(prior: Prior) -> Policy:
            policy = solve_policy(
                batch_size,
                self.budget,
                utility=utility,
                prior=prior,
                min_group=min_group,
                max_group=max_group,
                block_size=block_size,
                method=method,
            )
            if history_discount:
                policy.solve_histories()
            return policy

        self._history_discount = history_discount
        self.policy = solve(prior)  # with refitting, later policies replace this one
        # Limit the rollouts in flight, so that later ones are chosen after outcomes are known.
        self.max_in_flight = math.ceil(self.budget / waves)
        self._following = None
        if refit_every:
            if len(as_rows(prior)) > MOST_COMPONENTS:
                raise InputError(f"prior can mix at most {MOST_COMPONENTS} Betas if it is refitted")
            self._following = FollowingPrior(self.policy, solve, refit_every, refit_window)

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


class SolvedPolicy(Uniform):
    """The same, under a policy that the caller has solved."""

    def __init__(self, policy: Policy, waves: int) -> None:
        super().__init__(
            batch_size=policy.batch_size, group_size=policy.budget // policy.batch_size
        )
        shared_prior(policy.prior)  # each step has other questions
        self.policy, self.max_in_flight = policy, math.ceil(self.budget / waves)

    def choose(self, state: State, questions: TrainingSet, tally: Tally, count: int) -> np.ndarray:
        return self.policy.choose(tally.successes, tally.failures, tally.pending, count)


class FollowingPrior:
    """Refits AdaRoll's prior to the last `window` groups every `every` steps, and solves again."""

    def __init__(
        self, first: Policy, solve: Callable[[Prior], Policy], every: int, window: int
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
