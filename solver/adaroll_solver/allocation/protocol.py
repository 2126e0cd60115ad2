"""What a training loop asks of an allocator, and what it tells it.

A step calls `plan` once, `choose` whenever it can start more rollouts, and `update` at its end.
A *group* is the rollouts of one question in one step. Groups are numbered in order of opening.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from adaroll_solver.allocation.tally import Tally
from adaroll_solver.allocation.training_set import TrainingSet

# All that an allocator carries from step to step: arrays whose shapes never change. Checkpoints
# hold it. Methods return a new state and leave the old one as it is, so a step can be given up.
State = dict[str, np.ndarray]


class Outcomes(NamedTuple):
    """A step's N finished rollouts, ordered by group and then by when they started.

    Attributes:
        group_id: each rollout's group, as an index into the arrays of the `Tally`.
        success: 1 if the rollout succeeded, 0 if it failed, and NaN if it is ungraded.
        reward: the real number that the objective maximises, or NaN if the rollout is ungraded.
        tokens: how many tokens the rollout generated.
        logprobs: [N, T], the log-probability of each token that was sampled, and 0 elsewhere. It is
            None if the trainer does not know them.
    """

    group_id: np.ndarray
    success: np.ndarray
    reward: np.ndarray
    tokens: np.ndarray
    logprobs: np.ndarray | None = None


class Feedback(NamedTuple):
    """What an allocator tells the update and the log at the end of a step.

    Attributes:
        baselines: one number for each rollout. The advantage is then reward − baseline, and every
            rollout counts the same in the loss. With None, the objective compares the rollouts
            of each group and weights them itself.
        weights: a factor on each rollout's advantage. A rollout of weight 0 is left out of the
            loss.
        metrics: figures to add to the step's row of the log.
        chances: for each rollout, the chance that the update needs to compute it. The advantage of
            one that is computed is divided by its chance, so the expected gradient is unchanged.
        usual_tokens: a length that was fixed before the step. The objective "grpo" then divides
            each rollout's loss by this, since its own length would bias the gradient.
    """

    baselines: ArrayLike | None = None
    weights: ArrayLike | None = None
    metrics: Mapping[str, Any] = MappingProxyType({})
    chances: ArrayLike | None = None
    usual_tokens: float | None = None


class Allocator:
    """Decides which questions a step asks, and how many rollouts each one gets.

    The base class is plain GRPO. Subclass it and override what should differ. A run calls `init`
    once. Each step then calls `plan`, `choose` whenever slots are free, and finally `update`.

    Keep everything that must outlast a step in the state, a dict of NumPy arrays whose shapes and
    types never change. Checkpoints hold it. Return a new state and never modify the old one.

    Args:
        batch_size: B, the number of questions that plain GRPO asks in a step.
        group_size: G, the number of rollouts that plain GRPO gives each question.

    Attributes:
        budget: the rollouts of a step, N = B·G.
        most_groups: the most groups that a step may open. It fixes shapes that are compiled.
        most_rollouts: the most rollouts that a step may start. It also fixes compiled shapes.
        max_in_flight: the most rollouts that should run at once.
        draws_evenly: whether every question is equally likely to be asked. Only then do a step's
            outcomes estimate the accuracy on the training set.
    """

    draws_evenly = False

    def __init__(self, *, batch_size: int, group_size: int) -> None:
        self.batch_size, self.group_size = batch_size, group_size
        self.budget = batch_size * group_size
        self.most_groups = self.most_rollouts = self.max_in_flight = self.budget

    @property
    def is_adaptive(self) -> bool:
        """Whether `choose` is overridden, and so may read the outcomes of the current step.

        If it is not, sampling never waits for a reward.
        """
        return getattr(self.choose, "__func__", None) is not Allocator.choose

    def in_charge(self, state: State) -> "Allocator":
        """Returns the allocator whose attributes hold for the next step: by default, this one."""
        return self

    def init(self, questions: TrainingSet) -> State:
        """Returns the state before the first step."""
        return {}

    def plan(self, state: State, questions: TrainingSet, tally: Tally) -> State:
        """Opens the step's first groups, each with its planned size, and returns the state.

        Args:
            state: the state after the previous step.
            questions: the training set.
            tally: the step's empty tally. Add groups to it with `tally.open`.
        """
        tally.open(questions.shuffled(tally.step, self.batch_size), self.group_size)
        return state

    def choose(self, state: State, questions: TrainingSet, tally: Tally, count: int) -> np.ndarray:
        """Returns the group of each rollout to start next. By default it fills the planned sizes.

        The step ends when this returns no group and no rollout is in flight.

        Args:
            state: the state that `plan` returned.
            questions: the training set.
            tally: the step's groups and their outcomes so far. More groups may be opened in it.
            count: the most rollouts that can start now. Returning fewer is allowed.
        """
        return tally.fill(tally.planned, count)

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        """Returns the state for the next step, and this step's baselines, weights and metrics.

        Args:
            state: the state that `plan` returned.
            questions: the training set.
            tally: the step's groups and their final counts.
            outcomes: the result of each of the step's rollouts.
        """
        return state, Feedback()
