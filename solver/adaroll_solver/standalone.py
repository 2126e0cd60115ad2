"""The curriculum around any rollout function, without the trainer."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from adaroll_solver.allocation.curriculum import DEFAULT_FOCUS, CurriculumAllocator, beliefs_of
from adaroll_solver.allocation.driver import AllocatorStep, initial_state, layout_of
from adaroll_solver.allocation.protocol import Outcomes, TrainingSet
from adaroll_solver.archive import Format
from adaroll_solver.arguments import numbers, whole_number
from adaroll_solver.errors import InputError

FORMAT = Format("curriculum", 1, "Copy it again, or load an earlier one.")
MOST_QUESTIONS, LARGEST_BUDGET, LARGEST_SEED = 2**24, 2**20, 2**32 - 1


@dataclass(frozen=True, eq=False)
class CurriculumBatch:
    """One step's rollouts, in the order in which `roll_out` was asked for them.

    Attributes:
        questions: each rollout's question. The rollouts of one question are side by side.
        rewards: each rollout's reward, as `roll_out` returned it.
        advantages: each rollout's advantage, which is 0 where the reward is NaN. The loss to
            minimise is −mean(advantage · log-probability).
        metrics: the step's figures, under the names that they have in a run's metrics.jsonl.
    """

    questions: np.ndarray
    rewards: np.ndarray
    advantages: np.ndarray
    metrics: Mapping[str, Any]


class Curriculum:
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
        self.num_questions = whole_number("num_questions", num_questions, 1, MOST_QUESTIONS)
        self.budget = whole_number("budget", budget, 1, LARGEST_BUDGET)
        if (prompt_tokens is None) != (rollout_tokens is None):
            raise InputError("prompt_tokens and rollout_tokens must be given together")
        if prompt_tokens is None or rollout_tokens is None:
            prompt_tokens, rollout_tokens = 0, 1
        if numbers("rollout_tokens", rollout_tokens, shape=()) < 1:
            raise InputError(f"rollout_tokens must be 1 or more, not {rollout_tokens!r}")
        shape = (self.num_questions,) if np.ndim(prompt_tokens) else ()
        self._questions = TrainingSet(
            self.num_questions,
            whole_number("seed", seed, 0, LARGEST_SEED),
            numbers("prompt_tokens", prompt_tokens, shape=shape),
            float(rollout_tokens),
        )
        self._allocator = CurriculumAllocator(batch_size=self.budget, group_size=1, focus=focus)
        self._state, self.steps = initial_state(self._allocator, self._questions), 0

    def __repr__(self) -> str:
        return (
            f"Curriculum({self.num_questions:,} questions, {self.budget:,} rollouts a step, "
            f"after {self.steps:,} steps)"
        )

    @property
    def pass_rates(self) -> np.ndarray:
        """The current estimate (the posterior mean) of each question's pass rate."""
        return beliefs_of(self._state).posterior(self.steps)[0]

    def step(self, roll_out: Callable[[np.ndarray], ArrayLike]) -> CurriculumBatch:
        """Runs one step of `budget` rollouts, and updates the beliefs from their outcomes.

        If it raises an exception, the curriculum is left as it was.

        Args:
            roll_out: takes an array of questions, in which one may occur several times. It returns
                a 0 or 1 for each entry, or NaN for a rollout that could not be graded.

        Returns:
            The step's questions, rewards, advantages and metrics.

        Raises:
            ValueError: if `roll_out` returns any other value, or the wrong number of them.
        """
        step = AllocatorStep(self._allocator, self._state, self._questions, self.steps + 1)
        group_id = step.choose(step.tally, self.budget)
        questions = step.tally.questions[group_id]
        given = roll_out(questions.copy())
        rewards = numbers(
            "roll_out's result", given, shape=questions.shape, at_most=1, whole=True, or_nan=True
        )
        lengths = np.full(self.budget, self._questions.rollout_tokens)
        self._state, feedback = step.finish(Outcomes(group_id, rewards, rewards, lengths))
        self.steps += 1
        advantages = np.nan_to_num(rewards - np.asarray(feedback.baselines))
        advantages *= 1 if feedback.weights is None else feedback.weights
        return CurriculumBatch(questions, rewards, advantages, feedback.metrics)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the curriculum to one file at exactly `path`, atomically. `load` reads it."""
        settings = {
            "num_questions": self.num_questions,
            "budget": self.budget,
            "seed": self._questions.seed,
            "focus": self._allocator.focus,
            "rollout_tokens": self._questions.rollout_tokens,
        }
        arrays = {"prompt_tokens": self._questions.prompt_tokens, **self._state}
        FORMAT.write(path, {"settings": settings, "steps": self.steps}, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a curriculum that `save` wrote. It continues exactly as the original would have.

        Raises:
            ValueError: if the file is damaged, is not a curriculum, or is from a newer release.
        """
        with FORMAT.reading(path) as (header, arrays):
            loaded = cls(**header["settings"], prompt_tokens=arrays["prompt_tokens"])
            loaded.steps = whole_number("steps", header["steps"], 0)
            blank, loaded._state = loaded._state, {name: arrays[name] for name in loaded._state}
            if layout_of(loaded._state) != layout_of(blank):
                raise InputError("its arrays do not fit its settings")
        return loaded
