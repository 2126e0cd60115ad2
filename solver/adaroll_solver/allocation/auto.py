"""The default: until solved where that teaches faster, and plain GRPO elsewhere."""

import numpy as np

from adaroll_solver.allocation.protocol import Allocator, Feedback, Outcomes, State
from adaroll_solver.allocation.recent import Recent
from adaroll_solver.allocation.tally import Tally
from adaroll_solver.allocation.training_set import TrainingSet
from adaroll_solver.allocation.uniform import Uniform
from adaroll_solver.allocation.until_solved import UntilSolved, failures_before

# The free entropies, in nats, below which the run turns to until solved, and above which it turns
# back. The gap keeps noise from switching it to and fro.
SHORT_REPLIES, LONG_REPLIES = 6.0, 9.0


class Auto(Allocator):
    """Chooses each step's rule from the rollouts of the earlier steps, and never by the clock.

    A run that stays with plain GRPO equals one of `Uniform`.

    Attributes:
        groups_needed: a reason to stay with plain GRPO that the rollouts cannot show, such as a
            choice of advantage. The trainer sets it.
    """

    draws_evenly = True
    groups_needed = ""

    def __init__(self, *, batch_size: int, group_size: int, waves: int = 4) -> None:
        super().__init__(batch_size=batch_size, group_size=group_size)
        self._uniform = Uniform(batch_size=batch_size, group_size=group_size)
        self._until_solved = UntilSolved(batch_size=batch_size, group_size=group_size, waves=waves)

    def init(self, questions: TrainingSet) -> State:
        return self._until_solved.init(questions) | {
            "rewards": np.zeros(2),  # of the first failure and of the first success
            "seen": np.zeros(2, bool),  # whether there has been one
            "graded": np.zeros(1, bool),  # whether any rollout has had another reward
            "short": np.zeros(1, bool),  # whether the free entropy is low
        }

    def in_charge(self, state: State) -> Allocator:
        return self._uniform if self._why_uniform(state) else self._until_solved

    def plan(self, state: State, questions: TrainingSet, tally: Tally) -> State:
        if not self._why_uniform(state):
            return self._until_solved.plan(state, questions, tally)
        tally.open(questions.in_order(int(state["opened"][0]), self.batch_size), self.group_size)
        return state | {"failures": np.zeros_like(state["failures"])}

    def choose(self, state: State, questions: TrainingSet, tally: Tally, count: int) -> np.ndarray:
        return self.in_charge(state).choose(state, questions, tally, count)

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        if reason := self._why_uniform(state):
            recent = Recent.of(state).after(outcomes, failures_before(outcomes, state["failures"]))
            state = state | vars(recent) | {"opened": state["opened"] + self.batch_size}
            feedback = Feedback()
        else:
            reason = "the reward is pass or fail, and right replies have a low free entropy"
            state, feedback = self._until_solved.update(state, questions, tally, outcomes)
        short = _has_short_replies(state, outcomes)
        return (
            state | _rewards_seen(state, outcomes) | {"short": np.array([short])},
            feedback._replace(metrics={**feedback.metrics, "allocator_reason": reason}),
        )

    def _why_uniform(self, state: State) -> str:
        """Empty if the step should sample until solved."""
        reasons = (
            (self.groups_needed, self.groups_needed),
            (not state["seen"].any(), "no rollout has been measured yet"),
            (state["graded"][0], "the reward is graded, and not just pass or fail"),
            (not state["seen"][1], "no rollout has succeeded yet"),
            (not state["seen"][0], "no rollout has failed yet"),
            (not state["short"][0], "right replies have a high free entropy"),
        )
        return next((reason for holds, reason in reasons if holds), "")


def _has_short_replies(state: State, outcomes: Outcomes) -> bool:
    count, total = Recent.of(state).entropy
    if not count or outcomes.logprobs is None:
        return False
    if state["short"][0]:
        return bool(total / count < LONG_REPLIES)
    # One short, lucky guess says little. So the step's mean reply counts as one more success.
    usual = -outcomes.logprobs[np.isfinite(outcomes.logprobs)].sum() / len(outcomes.logprobs)
    return bool((total + usual) / (count + 1) < SHORT_REPLIES)


def _rewards_seen(state: State, outcomes: Outcomes) -> State:
    rewards, seen, graded = (state[name].copy() for name in ("rewards", "seen", "graded"))
    for success in (0, 1):
        if len(given := outcomes.reward[outcomes.success == success]):
            if not seen[success]:
                rewards[success], seen[success] = given[0], True
            graded |= not np.allclose(given, rewards[success], atol=0)
    return {"rewards": rewards, "seen": seen, "graded": graded}
