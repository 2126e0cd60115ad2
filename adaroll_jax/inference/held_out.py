"""The evaluations that a run makes as it goes."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from adaroll_jax.base.errors import InputError, check_name
from adaroll_jax.base.progress import Progress
from adaroll_jax.config.settings import Run
from adaroll_jax.data.identity import as_json, row_key
from adaroll_jax.data.question import Question
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.inference.accuracy import evaluation_metrics, reported_ks
from adaroll_jax.inference.evaluation import Evaluation
from adaroll_jax.model.network import Params
from adaroll_jax.rewards.protocol import TrainerState
from adaroll_jax.rewards.scoring import Scores
from adaroll_jax.runs.logs import Row
from adaroll_jax.sampling.sampler import Sampler
from adaroll_jax.tasks.task import Task

EXAMPLES_KEPT = 4  # questions of each set whose first completion is logged


class HeldOut:
    """Evaluates named sets of questions, with random keys that never change.

    The first set's figures have plain names. A named set's are also under "NAME/".
    """

    def __init__(
        self,
        sets: dict[str, Task],
        sampler: Sampler,
        run: Run,
        *,
        batch_size: int,
        slots: int,
        has_teacher: bool = False,
    ) -> None:
        self.sets, self._steps = sets, run.steps or 1
        is_graded = any(task.rewards.by_name for task in sets.values())
        samples = run.eval_samples if is_graded and run.eval_temperature != 0 else 1
        if samples < 8:  # enough questions to fill the slots
            batch_size = max(batch_size, slots // samples)
        self._evaluations = {
            name: Evaluation(sampler, task, samples, batch_size, run.seed)
            for name, task in sets.items()
        }
        if run.eval_every and not all(sets.values()):
            raise InputError(
                "There are too few different questions to hold any out. Give a Data.eval_source "
                "or eval_data, or set Run.eval_every = 0."
            )
        if run.keep_best:
            figures = [f"pass@{k}" for k in reported_ks(samples)]
            rewards = next(iter(sets.values())).rewards
            figures += ["reward", *(f"rewards/{name}" for name in rewards.by_name)]
            figures = figures * is_graded + ["teacher_kl"] * has_teacher
            named = [f"{name}/{figure}" for name in sets if name for figure in figures]
            check_name("Run.keep_best", run.keep_best, figures + named)

    def evaluate(
        self,
        params: Params,
        step: int,
        progress: Progress,
        teacher_kl: Callable[[list[Rollout]], float | None] | None = None,
    ) -> tuple[Row, list[Row]]:
        """The figures, and a few completions. `teacher_kl` is of each question's first rollout."""
        row: Row = {}
        examples: list[Row] = []
        for name, task in self.sets.items():
            state, scores, firsts = TrainerState(step, self._steps), [], []
            for batch in self._evaluations[name].batches(params, state, progress):
                scores.append(batch.scores)
                firsts += [rollout for rollout in batch.rollouts if rollout.number == 0]
            metrics = evaluation_metrics(task.questions, Scores.joined(scores))
            if teacher_kl:
                metrics["teacher_kl"] = teacher_kl(firsts)
            metrics["digests"] = _digests(task.questions)
            row = (row or metrics) | {f"{name}/{k}": x for k, x in metrics.items() if name}
            labels = {"step": step, "set": name} if name else {"step": step}
            examples += [labels | _example(rollout) for rollout in firsts[:EXAMPLES_KEPT]]
        return {"step": step, **row}, examples


def _example(rollout: Rollout) -> Row:
    return {
        "question": rollout.question.text,
        "answer": rollout.question.answer,
        "response": rollout.response,
        "reward": for_json(rollout.reward),
    }


def _digests(questions: list[Question]) -> dict[str, str]:
    """Of what is asked, and of what the rewards are given, whatever the template or the model."""
    parts: dict[str, list[Any]] = {"questions": [None] * len(questions)}
    if all(x.needs_answer for x in questions):
        parts["answers"] = [[x.answer, *x.other_answers] for x in questions]
    if all(x.row is not None for x in questions):
        parts["rows"] = [as_json(x.row) for x in questions]

    def digest(values: list[Any]) -> str:
        lines = map(json.dumps, zip(map(row_key, questions), values, strict=True))
        return hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()[:16]

    return {name: digest(values) for name, values in parts.items()}


def for_json(reward: float) -> float | None:
    """A whole number as an int, and a missing one as None."""
    return None if np.isnan(reward) else int(reward) if reward == int(reward) else float(reward)
