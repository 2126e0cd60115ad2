"""What a training loop asks of an allocator, and what it tells it.

A step calls `plan` once, `choose` whenever it can start more rollouts, and `update` at its end.
A *group* is the rollouts of one question in one step. Groups are numbered in order of opening.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from adaroll_solver.arguments import numbers

MOST_ROLLOUTS = 2**22  # that a built-in allocator may plan for in one step
# A run's other streams of randomness have the numbers from 1 to 3.
_ORDER_STREAM, _ALLOCATOR_STREAM = 0, 4


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """What an allocator knows about the questions: their number, their cost and the run's seed.

    Attributes:
        size: the number of questions. They are numbered from 0.
        seed: the run's seed, which `shuffled` and `random` draw from.
        prompt_tokens: the prompt tokens that are computed when a question's group opens, as one
            number for each question or one for all.
        rollout_tokens: a guess at a rollout's length, for use until some have been seen.
        first_step: `shuffled` counts steps from this one, for a run that took up its questions or
            its batch size after it.
        asked: how many questions of the order had been asked by then.
    """

    size: int
    seed: int = 0
    prompt_tokens: np.ndarray | float = 0.0
    rollout_tokens: float = 1.0
    first_step: int = 0
    asked: int = 0

    def shuffled(self, step: int, count: int) -> np.ndarray:
        """The questions that plain GRPO would ask at `step`, if it asked `count` in each step."""
        return self.in_order(self.asked + (step - 1 - self.first_step) * count, count)

    def in_order(self, start: int, count: int) -> np.ndarray:
        """The `count` questions that follow the first `start` in plain GRPO's order."""
        return _in_order(self.seed, _ORDER_STREAM, start, count, self.size)

    def random(self, step: int) -> np.random.RandomState:
        """A generator that depends only on the seed and `step`, so a resumed run repeats it."""
        return np.random.RandomState([self.seed, _ALLOCATOR_STREAM, step])


def batch_at(seed: int, stream: int, step: int, batch_size: int, questions: int) -> np.ndarray:
    """The questions [B] of `step` (from 1). Each epoch is a new shuffle of them all."""
    return _in_order(seed, stream, (step - 1) * batch_size, batch_size, questions)


def _in_order(seed: int, stream: int, start: int, count: int, questions: int) -> np.ndarray:
    indices = (divmod(i, questions) for i in range(start, start + count))
    return np.array([_shuffle(seed, stream, epoch, questions)[i] for epoch, i in indices], np.int64)


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, stream: int, epoch: int, questions: int) -> np.ndarray:
    # NumPy promises that RandomState's streams never change, and makes no promise for Generator's.
    return np.random.RandomState([seed, stream, epoch]).permutation(questions)


class Tally:
    """The groups of one step, and the counts of their outcomes so far.

    Each array has one entry for each group, in the order in which the groups were opened.

    Args:
        num_questions: the size of the training set.

    Attributes:
        step: the step's number, from 1.
        questions: each group's question, as an index into the training set.
        planned: the size that each group was opened with.
        successes: how many of each group's rollouts have succeeded.
        failures: how many of each group's rollouts have failed.
        pending: how many of each group's rollouts are in flight, or finished without a grade.
    """

    def __init__(self, num_questions: int, step: int = 1) -> None:
        self.step, self._num_questions = step, num_questions
        self.questions, self.planned = np.zeros((2, 0), np.int64)
        self.successes, self.failures, self.pending = np.zeros((3, 0), np.int64)

    def __len__(self) -> int:
        return len(self.questions)

    @property
    def sizes(self) -> np.ndarray:
        """How many rollouts each group has started."""
        return self.successes + self.failures + self.pending

    def open(self, questions: ArrayLike, sizes: ArrayLike = 0) -> np.ndarray:
        """Adds a group for each of `questions`, and returns the numbers of the new groups.

        Args:
            questions: indices into the training set. A repeated question gets a group each time.
            sizes: the planned size of each new group, or one size for all of them.
        """
        count, first = np.size(questions), len(self)
        last = self._num_questions - 1
        new = numbers("questions", questions, shape=(count,), at_most=last, whole=True)
        planned = numbers("sizes", sizes, shape=(count,) if np.ndim(sizes) else (), whole=True)
        self.questions = np.append(self.questions, new)
        self.planned = np.append(self.planned, np.broadcast_to(planned, count))
        self.successes, self.failures, self.pending = (
            np.pad(counts, (0, count)) for counts in (self.successes, self.failures, self.pending)
        )
        return np.arange(first, first + count)

    def fill(self, sizes: int | np.ndarray, count: int) -> np.ndarray:
        """Returns the groups of the next rollouts, filling one group after another.

        Args:
            sizes: the size that each group should reach, or one size for all of them.
            count: the most rollouts to return.
        """
        return np.repeat(np.arange(len(self)), np.maximum(sizes - self.sizes, 0))[:count]

    def start(self, group: int) -> int:
        """Counts a new rollout of `group` as pending, and returns its index within the group."""
        self.pending[group] += 1
        return int(self.successes[group] + self.failures[group] + self.pending[group]) - 1

    def finish(self, group: int, success: float) -> None:
        """Records a rollout's success (1) or failure (0). An ungraded one (NaN) stays pending."""
        if not np.isnan(success):
            self.pending[group] -= 1
            (self.successes if success else self.failures)[group] += 1


# All that an allocator carries from step to step: arrays whose shapes never change. Checkpoints
# hold it. Methods return a new state and leave the old one as it is, so a step can be given up.
State = dict[str, np.ndarray]
OPENED = "opened"


class Outcomes(NamedTuple):
    """A step's N finished rollouts, ordered by group and then by when they started.

    Attributes:
        group_id: each rollout's group, as an index into the arrays of the `Tally`.
        success: 1 if the rollout succeeded, 0 if it failed, and NaN if it is ungraded.
        reward: the real number that the objective maximises, or NaN if the rollout is ungraded.
        tokens: how many tokens the rollout generated.
        logprobs: [N, T], the log-probability of each token that was sampled, and 0 elsewhere. It is
            None if the trainer does not know them, and NaN for a rollout where it does not.
        is_graded: whether `success` is only a guess: it comes from a reward that the user did not
            name for it, and whose values are more than one for success and one for failure.
    """

    group_id: np.ndarray
    success: np.ndarray
    reward: np.ndarray
    tokens: np.ndarray
    logprobs: np.ndarray | None = None
    is_graded: bool = False


def is_graded(values: np.ndarray, success: np.ndarray) -> bool:
    """Whether a reward has given its failures, or its successes, more than one value."""
    given = (values[(success == outcome) & ~np.isnan(values)] for outcome in (0, 1))
    return any(len(x) and not np.allclose(x, x[0], atol=0) for x in given)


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
    Those three are given the latest `state`, the training set as `questions`, and the step's
    `tally`, which holds its groups and their outcomes so far.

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
        gives_baselines: whether its feedback always has `baselines`. A group may then be a single
            rollout, and the objective's advantage and weighting have no effect.
        gives_chances: whether its feedback always has `chances`, which replace the objective's.
        counts_opened: whether its state has, as "opened" [1], the number of questions that it has
            opened, from `questions.asked`. An epoch then counts those, and not B for each step.
    """

    draws_evenly = False
    gives_baselines = False
    gives_chances = False
    counts_opened = False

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
        """Opens the step's first groups with `tally.open`, and returns the state."""
        tally.open(questions.shuffled(tally.step, self.batch_size), self.group_size)
        return state

    def choose(self, state: State, questions: TrainingSet, tally: Tally, count: int) -> np.ndarray:
        """Returns the group of each rollout to start next, for at most `count` rollouts.

        By default it fills the planned sizes. It may also open more groups. The step ends when it
        returns no group and no rollout is in flight.
        """
        return tally.fill(tally.planned, count)

    def update(
        self, state: State, questions: TrainingSet, tally: Tally, outcomes: Outcomes
    ) -> tuple[State, Feedback]:
        """Returns the state for the next step, and this step's baselines, weights and metrics."""
        return state, Feedback()

    def measure(self, state: State, tally: Tally, outcomes: Outcomes, scores: np.ndarray) -> State:
        """Returns the state once the model has learnt from the step. Not every trainer calls it.

        `scores` [N, D] has each rollout's ∇ log-probability, projected to a few dimensions, times
        the size of its advantage. A row is 0 if the update did not compute that rollout.
        """
        return state
