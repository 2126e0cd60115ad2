"""What a run stores to explain itself: a few rollouts, the beliefs, and questions never solved."""

import json

import numpy as np

from adaroll_jax.data.question import Question
from adaroll_jax.data.task import as_json
from adaroll_jax.runs.journal import Snapshot
from adaroll_jax.runs.state import State
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.training.question_counts import QuestionCounts
from adaroll_jax.training.rollout_rows import question_of, rollout_row
from adaroll_jax.training.trainer import Row, Trainer
from adaroll_solver.allocation.curriculum import CurriculumAllocator, beliefs_of

SNAPSHOTS_A_DOUBLING = 16  # of the run's length
ROLLOUTS_KEPT = 4  # in a snapshot
BELIEF_BINS = 10
UNSOLVED_KEPT = 100  # in never_solved.json
UNSOLVED_IN_SNAPSHOT = 20
LONGEST_TEXT = 4000  # characters


def is_snapshot_step(step: int) -> bool:
    """Every step to 32, every second to 64, every fourth to 128, and so on: 271 in a million.

    It depends on the step alone, so a run that is extended stores what an unbroken one does.
    """
    return step % 2 ** max((step // SNAPSHOTS_A_DOUBLING).bit_length() - 1, 0) == 0


def asked_questions(rollouts: Rollouts) -> list[int]:
    """Each group's index into the training set, in the order of the log's `group_sizes`."""
    return rollouts.tally.questions[rollouts.tally.sizes > 0].tolist()


class Diagnostics:
    """Follows a run's questions, from the lines of metrics.jsonl that it has logged so far."""

    def __init__(self, trainer: Trainer, logged: list[Row]) -> None:
        self._trainer, self._questions = trainer, trainer.training.questions
        self._counts = QuestionCounts(len(self._questions))
        for metrics in logged:
            self._counts.add(metrics)

    def observe(self, state: State, metrics: Row, rollouts: Rollouts) -> Snapshot | None:
        """Counts a step's outcomes, and gives its snapshot if one is due."""
        self._counts.add(metrics)
        if not is_snapshot_step(state.step):
            return None
        return Snapshot(
            samples=[self._sample(state.step, rollouts, x) for x in _spread_by_reward(rollouts)],
            beliefs=self._beliefs(state),
            never_solved=self.never_solved(state.step, UNSOLVED_IN_SNAPSHOT)["questions"],
        )

    def never_solved(self, step: int, most: int = UNSOLVED_KEPT) -> Row:
        """The contents of never_solved.json."""
        counts, unsolved = self._counts, self._counts.never_solved()
        listed = [
            {"id": int(x), "attempts": int(counts.attempts[x]), **_described(self._questions[x])}
            for x in unsolved[:most]
        ]
        return {
            "step": step,
            "first_step": counts.first_step,
            "asked": int(np.count_nonzero(counts.attempts)),
            "count": len(unsolved),
            "questions": listed,
        }

    def _sample(self, step: int, rollouts: Rollouts, index: int) -> Row:
        rollout = rollout_row(self._trainer, rollouts, index)
        sample = {
            "step": step,
            **_described(question_of(self._trainer, rollouts, index)),
            "response": _shortened(rollout["response"]),
            "reward": rollout["reward"],
            "rewards": rollout["rewards"],
        }
        if "transcript" in rollout:
            sample["transcript"] = [
                {"role": x["role"], "content": _shortened(x["content"])}
                for x in rollout["transcript"]
            ]
        return sample

    def _beliefs(self, state: State) -> Row:
        """A histogram, so that its size does not grow with the training set."""
        if isinstance(self._trainer.allocator, CurriculumAllocator):
            beliefs = beliefs_of(state.allocator)
            rates = beliefs.posterior(state.step)[0][beliefs.visited > 0]
        else:
            rates = self._counts.pass_rates()[self._counts.attempts > 0]
        counts = np.histogram(rates, BELIEF_BINS, (0, 1))[0].tolist()
        return {"step": state.step, "counts": counts, "unseen": len(self._questions) - len(rates)}


def _spread_by_reward(rollouts: Rollouts) -> list[int]:
    """Evenly spaced in order of reward, so the best and the worst are among them."""
    ranked = np.argsort(-rollouts.scores.reward, kind="stable")  # an ungraded one comes last
    places = np.linspace(0, len(ranked) - 1, min(ROLLOUTS_KEPT, len(ranked))).round()
    return ranked[places.astype(int)].tolist()


def _described(question: Question) -> Row:
    """Where a user's reward needs no answer, the whole row stands in for one."""
    answer = question.answer or json.dumps(as_json(question.row or {}), ensure_ascii=False)
    texts = {"origin": question.origin, "question": question.text, "answer": answer}
    return {name: _shortened(text) for name, text in texts.items()}


def _shortened(text: str) -> str:
    """Both ends are kept, since a response's answer is at its end."""
    if (excess := len(text) - LONGEST_TEXT) <= 0:
        return text
    half = LONGEST_TEXT // 2
    return f"{text[:half]}\n[{excess:,} characters left out]\n{text[-half:]}"
