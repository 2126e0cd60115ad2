"""What a run stores to explain itself: a few rollouts, the beliefs, and questions never solved."""

import numpy as np

from adaroll_jax.data.question import Question
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.inference.held_out import for_json
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.runs.journal import Snapshot
from adaroll_jax.runs.logs import Row
from adaroll_solver import Allocator
from adaroll_solver.allocation.auto import Auto
from adaroll_solver.allocation.beliefs import DISCOUNT, Beliefs
from adaroll_solver.allocation.curriculum import CurriculumAllocator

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


def rollout_row(rollout: Rollout) -> Row:
    """A rollout as plain data, for `Step.rollouts` and the stored samples alike."""
    question, turns = rollout.question, [turn.as_text() for turn in rollout.transcript]
    return {
        "prompt": question.text if question.prompt is None else question.prompt,
        "response": rollout.response,
        "reward": for_json(rollout.reward),
        "success": for_json(rollout.success),
        "rewards": {name: for_json(value) for name, value in rollout.rewards.items()},
        "group": rollout.group,
        "row": question.row,
        **({"transcript": turns} if turns else {}),
    }


class QuestionCounts:
    """Adds up the lines of metrics.jsonl. A resumed run reads them again, so none of it is saved.

    Attributes:
        attempts, successes: [Q], each question's graded rollouts, and those that succeeded.
        first_step: the first step that was counted, or None. Earlier releases did not log which
            questions a step asked.
    """

    def __init__(self, num_questions: int) -> None:
        self.attempts, self.successes = np.zeros((2, num_questions), np.int64)
        self.first_step: int | None = None
        self._recent = np.zeros((2, num_questions))  # attempts and successes, discounted

    def add(self, metrics: Row) -> None:
        if "question_ids" not in metrics:
            return
        self.first_step = self.first_step or metrics["step"]
        # A small training set can give one question several groups in a step.
        asked, of_group = np.unique(metrics["question_ids"], return_inverse=True)
        successes, failures = (np.bincount(of_group, metrics[x]) for x in ("successes", "failures"))
        new = np.array([successes + failures, successes], np.int64)
        self.attempts[asked] += new[0]
        self.successes[asked] += new[1]
        self._recent[:, asked] = self._recent[:, asked] * DISCOUNT ** new[0] + new

    def pass_rates(self) -> np.ndarray:
        """[Q], the mean of Beta(½ + s, ½ + f). Counts are discounted as the curriculum's are."""
        return (self._recent[1] + 0.5) / (self._recent[0] + 1)

    def never_solved(self) -> np.ndarray:
        """The questions that were graded and never succeeded, with the most tried first."""
        found = np.flatnonzero((self.attempts > 0) & (self.successes == 0))
        return found[np.argsort(-self.attempts[found], kind="stable")]


class Diagnostics:
    """Follows a run's questions, from the lines of metrics.jsonl that it has logged so far."""

    def __init__(self, questions: list[Question], allocator: Allocator, logged: list[Row]) -> None:
        self._questions, self._allocator = questions, allocator
        self._counts = QuestionCounts(len(self._questions))
        for metrics in logged:
            self._counts.add(metrics)

    def observe(self, state: RunState, metrics: Row, rollouts: list[Rollout]) -> Snapshot | None:
        """Counts a step's outcomes, and gives its snapshot if one is due."""
        self._counts.add(metrics)
        if not is_snapshot_step(state.step):
            return None
        return Snapshot(
            samples=[_sample(state.step, x) for x in _spread_by_reward(rollouts)],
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

    def _beliefs(self, state: RunState) -> Row:
        """A histogram, so that its size does not grow with the training set."""
        if isinstance(self._allocator.in_charge(state.allocator), Auto | CurriculumAllocator):
            beliefs = Beliefs.of(state.allocator)
            rates = beliefs.posterior(state.step)[0][beliefs.visited > 0]
        else:
            rates = self._counts.pass_rates()[self._counts.attempts > 0]
        counts = np.histogram(rates, BELIEF_BINS, (0, 1))[0].tolist()
        return {"step": state.step, "counts": counts, "unseen": len(self._questions) - len(rates)}


def _spread_by_reward(rollouts: list[Rollout]) -> list[Rollout]:
    """Evenly spaced in order of reward, so the best and the worst are among them."""
    ranked = np.argsort([-x.reward for x in rollouts], kind="stable")  # an ungraded one comes last
    places = np.linspace(0, len(ranked) - 1, min(ROLLOUTS_KEPT, len(ranked))).round()
    return [rollouts[index] for index in ranked[places.astype(int)]]


def _sample(step: int, rollout: Rollout) -> Row:
    row = rollout_row(rollout)
    turns = [x | {"content": _shortened(x["content"])} for x in row.get("transcript", ())]
    return {
        "step": step,
        **_described(rollout.question),
        "response": _shortened(rollout.response),
        "reward": row["reward"],
        "rewards": row["rewards"],
        **({"transcript": turns} if turns else {}),
    }


def _described(question: Question) -> Row:
    """No other column is stored, since a row may hold what its owner would not publish."""
    texts = {"origin": question.origin, "question": question.text, "answer": question.answer}
    return {name: _shortened(text) for name, text in texts.items()}


def _shortened(text: str) -> str:
    """Both ends are kept, since a response's answer is at its end."""
    if (excess := len(text) - LONGEST_TEXT) <= 0:
        return text
    half = LONGEST_TEXT // 2
    return f"{text[:half]}\n[{excess:,} characters left out]\n{text[-half:]}"
