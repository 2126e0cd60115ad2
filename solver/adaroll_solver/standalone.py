"""The default rule and the curriculum around any rollout function, without the trainer."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from adaroll_solver.allocation.auto import Auto
from adaroll_solver.allocation.beliefs import Beliefs
from adaroll_solver.allocation.curriculum import DEFAULT_FOCUS, CurriculumAllocator
from adaroll_solver.allocation.driver import AllocatorStep, initial_state, layout_of
from adaroll_solver.allocation.protocol import Allocator, Outcomes, TrainingSet
from adaroll_solver.archive import Format
from adaroll_solver.arguments import LARGEST, numbers, whole_number
from adaroll_solver.errors import InputError

REMEDY = "Copy it again, or load an earlier one."
MOST_QUESTIONS, LARGEST_BUDGET, LARGEST_SEED = 2**24, 2**20, 2**32 - 1
FIRST_GROUP = 8


class Sampled(NamedTuple):
    """What a rollout function may return, if it knows more than each rollout's success.

    Attributes:
        success: 1 or 0 for each rollout, or NaN for one that could not be graded.
        reward: the number to maximise, such as a sum of several rewards. By default, `success`.
        tokens: the length of each reply.
        logprob: the log-probability of each whole reply. That of a failure may be NaN.
    """

    success: ArrayLike
    reward: ArrayLike | None = None
    tokens: ArrayLike | None = None
    logprob: ArrayLike | None = None


@dataclass(frozen=True, eq=False)
class CurriculumBatch:
    """One step's rollouts, in the order in which `roll_out` was asked for them.

    Attributes:
        questions: each rollout's question. The rollouts of one group are side by side.
        rewards: each rollout's reward, as `roll_out` returned it.
        advantages: each rollout's advantage, which is 0 where the reward is NaN. The loss to
            minimise is −mean(advantage · log-probability).
        metrics: the step's figures, under the names that they have in a run's metrics.jsonl.
    """

    questions: np.ndarray
    rewards: np.ndarray
    advantages: np.ndarray
    metrics: Mapping[str, Any]


class _AroundASampler:
    """An allocator whose groups are fixed before sampling, with its state."""

    _format: ClassVar[Format]

    def __init__(
        self,
        allocator: Allocator,
        num_questions: int,
        seed: int,
        prompt_tokens: ArrayLike,
        rollout_tokens: float,
    ) -> None:
        self.num_questions = whole_number("num_questions", num_questions, 1, MOST_QUESTIONS)
        if numbers("rollout_tokens", rollout_tokens, shape=()) < 1:
            raise InputError(f"rollout_tokens must be 1 or more, not {rollout_tokens!r}")
        shape = (self.num_questions,) if np.ndim(prompt_tokens) else ()
        self._questions = TrainingSet(
            self.num_questions,
            whole_number("seed", seed, 0, LARGEST_SEED),
            numbers("prompt_tokens", prompt_tokens, shape=shape),
            float(rollout_tokens),
        )
        self._allocator, self.budget = allocator, allocator.budget
        self._state, self.steps = initial_state(allocator, self._questions), 0

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.num_questions:,} questions, {self.budget:,} rollouts a "
            f"step, after {self.steps:,} steps)"
        )

    @property
    def pass_rates(self) -> np.ndarray:
        """The current estimate (the posterior mean) of each question's pass rate."""
        return Beliefs.of(self._state).posterior(self.steps)[0]

    def step(self, roll_out: Callable[[np.ndarray], ArrayLike | Sampled]) -> CurriculumBatch:
        """Runs one step of `budget` rollouts, and updates the beliefs from their outcomes.

        If it raises an exception, the beliefs are left as they were.

        Args:
            roll_out: takes an array of questions, in which one may occur several times. It returns
                a 0 or 1 for each entry, or NaN for a rollout that could not be graded. It may
                also return those in a `Sampled`.

        Returns:
            The step's questions, rewards, advantages and metrics.

        Raises:
            ValueError: if `roll_out` returns any other value, or the wrong number of them.
        """
        step = AllocatorStep(self._allocator, self._state, self._questions, self.steps + 1)
        group_id = step.choose(step.tally, self.budget)
        questions = step.tally.questions[group_id]
        outcomes = self._outcomes(group_id, roll_out(questions.copy()))
        self._state, feedback = step.finish(outcomes)
        self.steps += 1
        advantages = np.nan_to_num(outcomes.reward - np.asarray(feedback.baselines))
        advantages *= 1 if feedback.weights is None else feedback.weights
        return CurriculumBatch(questions, outcomes.reward, advantages, feedback.metrics)

    def _outcomes(self, group_id: np.ndarray, given: ArrayLike | Sampled) -> Outcomes:
        sampled, shape = given if isinstance(given, Sampled) else Sampled(given), group_id.shape
        success = reward = numbers(
            "roll_out's result", sampled.success, shape=shape, at_most=1, whole=True, or_nan=True
        )
        if sampled.reward is not None:
            reward = numbers("reward", sampled.reward, shape=shape, at_least=-LARGEST, or_nan=True)
            success, reward = np.where(np.isnan(success + reward), np.nan, [success, reward])
        tokens, logprobs = np.full(shape, self._questions.rollout_tokens), None
        if sampled.tokens is not None:
            tokens = numbers("tokens", sampled.tokens, shape=shape)
        if sampled.logprob is not None:
            logprobs = numbers(
                "logprob", sampled.logprob, shape=shape, at_least=-LARGEST, at_most=0, or_nan=True
            )
            if np.isnan(logprobs[success == 1]).any():
                raise InputError("logprob may be NaN only for a rollout that did not succeed")
            logprobs = logprobs[:, None]
        return Outcomes(group_id, success, reward, tokens, logprobs)

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments that are plain numbers."""
        return {
            "num_questions": self.num_questions,
            "budget": self.budget,
            "seed": self._questions.seed,
            "rollout_tokens": self._questions.rollout_tokens,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it to one file at exactly `path`, atomically. `load` reads that."""
        arrays = {"prompt_tokens": self._questions.prompt_tokens, **self._state}
        self._format.write(path, {"settings": self._settings(), "steps": self.steps}, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote. It continues exactly as the original would have.

        Raises:
            ValueError: if the file is damaged, holds something else, or is from a newer release.
        """
        with cls._format.reading(path) as (header, arrays):
            loaded = cls(**header["settings"], prompt_tokens=arrays["prompt_tokens"])
            loaded.steps = whole_number("steps", header["steps"], 0)
            blank, loaded._state = loaded._state, {name: arrays[name] for name in loaded._state}
            if layout_of(loaded._state) != layout_of(blank):
                raise InputError("its arrays do not fit its settings")
        return loaded


class AutoAllocation(_AroundASampler):
    """The default strategy, "auto": it chooses each step's rollouts, and gives their advantages.

    It judges the noise of the gradient by the replies' lengths and log-probabilities, so return
    those in a `Sampled` if you can.

    Args:
        num_questions: the size of the training set. Questions are numbered from 0.
        budget: the number of rollouts in a step.
        seed: fixes the order in which questions are opened.
        prompt_tokens: the length of the prompts, as one number or one for each question. Give it
            if your sampler and update compute a group's prompt only once.
        rollout_tokens: the usual length of a reply, if `roll_out` does not give the lengths.
    """

    _format = Format("allocation", 1, REMEDY)

    def __init__(
        self,
        num_questions: int,
        budget: int,
        seed: int = 0,
        *,
        prompt_tokens: ArrayLike = 0,
        rollout_tokens: float = 256,
    ) -> None:
        size = math.gcd(whole_number("budget", budget, 1, LARGEST_BUDGET), FIRST_GROUP)
        allocator = Auto(batch_size=budget // size, group_size=size)
        super().__init__(allocator, num_questions, seed, prompt_tokens, rollout_tokens)


class Curriculum(_AroundASampler):
    """Chooses each step's questions from a whole training set, and gives their advantages.

    It keeps a belief about every question's pass rate. The belief is the baseline, so a single
    rollout has a gradient, and questions that are sometimes solved are asked the most.

    Args:
        num_questions: the size of the training set. Questions are numbered from 0.
        budget: the number of rollouts in a step.
        seed: fixes the order in which new questions are first asked.
        focus: how strongly it prefers questions that are solved only some of the time. With 0,
            all questions are visited equally often.
        prompt_tokens: the length of the prompts, as one number or one for each question. Give it,
            with `rollout_tokens`, if your sampler and update compute a group's prompt only once:
            questions with long prompts then get several rollouts a visit.
        rollout_tokens: the usual length of a completion.
    """

    _format = Format("curriculum", 1, REMEDY)
    _allocator: CurriculumAllocator

    def __init__(
        self,
        num_questions: int,
        budget: int,
        seed: int = 0,
        *,
        focus: float = DEFAULT_FOCUS,
        prompt_tokens: ArrayLike | None = None,
        rollout_tokens: float | None = None,
    ) -> None:
        budget = whole_number("budget", budget, 1, LARGEST_BUDGET)
        if (prompt_tokens is None) != (rollout_tokens is None):
            raise InputError("prompt_tokens and rollout_tokens must be given together")
        if prompt_tokens is None or rollout_tokens is None:
            prompt_tokens, rollout_tokens = 0, 1
        allocator = CurriculumAllocator(batch_size=budget, group_size=1, focus=focus)
        super().__init__(allocator, num_questions, seed, prompt_tokens, rollout_tokens)

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"focus": self._allocator.focus}
