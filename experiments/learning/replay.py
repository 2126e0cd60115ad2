"""Judges allocators without training, by replaying a table of a real model's replies.

    python -m experiments.learning.replay runs/replay

A step's gradient is a sum over questions. If one question's part g has the mean signal a along the
other questions' gradient of pass@1, the variance v and the cost t, then a gradient of any given
quality takes tokens in proportion to v·t / a². The table takes half an hour on a CPU.
"""

import argparse
import os
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from adaroll_solver import Allocator, Outcomes, TrainingSet, advantages
from adaroll_solver.allocation.auto import Auto
from adaroll_solver.allocation.driver import AllocatorStep, initial_state
from adaroll_solver.allocation.uniform import Uniform
from experiments.learning.ablations import AllocationOnly, BaselineOnly

if TYPE_CHECKING:
    from experiments.learning.score_table import ScoreTable

QUESTIONS, BUDGET, STEPS, RESAMPLES = 80, 256, 400, 2000
PROMPT_TOKENS = 18  # of the study `explained`, after the start that its prompts share
ARMS = {  # the class, and G
    "groups of 4": (Uniform, 4),
    "groups of 8": (Uniform, 8),
    "baseline only, groups of 4": (BaselineOnly, 4),
    "allocation only": (AllocationOnly, 8),
    "auto": (Auto, 8),
}


class Replayed(NamedTuple):
    """Means over the visits to each of the table's Q questions."""

    gradient: np.ndarray  # [Q, D]
    square: np.ndarray  # [Q], of the gradient's length
    tokens: np.ndarray  # [Q]


def replay(allocator: Allocator, table: "ScoreTable", steps: int = STEPS) -> Replayed:
    """No question comes twice. Each is one of the table's, with its replies in a new order."""
    count, replies = table.success.shape
    questions = TrainingSet(steps * allocator.budget, prompt_tokens=PROMPT_TOKENS)
    state, rng = initial_state(allocator, questions), np.random.default_rng(0)
    unused = defaultdict[int, list[int]](lambda: rng.permutation(replies).tolist())
    credit, tokens = np.zeros((questions.size, replies)), np.zeros(questions.size)
    for number in range(1, steps + 1):
        step = AllocatorStep(allocator, state, questions, number)
        group = step.choose(step.tally, allocator.budget)
        asked = step.tally.questions[group]
        drawn = asked % count, np.array([unused[x].pop() for x in asked.tolist()])
        won = table.success[drawn]
        outcomes = Outcomes(group, won, won, table.lengths[drawn], table.logprobs[drawn])
        _, feedback = step.finish(outcomes)
        if feedback.baselines is None:
            advantage = np.asarray(advantages(won, group))
        else:
            chances = np.asarray(feedback.chances)
            is_kept = rng.random(len(step.tally))[group] < chances
            advantage = is_kept * (won - feedback.baselines) * feedback.weights
            advantage /= np.where(is_kept, chances, 1)
        state = step.measure(outcomes, table.probes[drawn] * np.abs(advantage)[:, None])
        credit[asked, drawn[1]] = advantage
        np.add.at(tokens, asked, outcomes.tokens)

    def means(question: int) -> tuple[np.ndarray, float, float]:
        spent, scores = tokens[question::count], table.scores[question]
        own = credit[question::count][spent > 0]  # [visits, replies]
        square = np.einsum("vi,ij,vj->", own, scores @ scores.T, own) / len(own)
        return own.mean(axis=0) @ scores, square, spent[spent > 0].mean()

    return Replayed(*map(np.array, zip(*map(means, range(count)), strict=True)))


def tokens_needed(replayed: Replayed, table: "ScoreTable", times: np.ndarray) -> np.ndarray:
    """v·t / a², where each row of `times` [resamples, Q] says how often a question is drawn."""
    centred = table.success - table.success.mean(axis=1, keepdims=True)
    wanted = np.einsum("qr,qrd->qd", centred, table.scores)

    def between_questions(products: np.ndarray) -> np.ndarray:
        others = 1 - np.eye(len(products))
        total, pairs = (((times @ x) * times).sum(axis=1) for x in (products * others, others))
        return total / pairs

    square, tokens = (times @ x / times.sum(axis=1) for x in (replayed.square, replayed.tokens))
    variance = square - between_questions(replayed.gradient @ replayed.gradient.T)
    return variance * tokens / between_questions(replayed.gradient @ wanted.T) ** 2


def resamples(count: int) -> np.ndarray:
    """The questions as they are, and then drawn with replacement."""
    drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    return np.vstack([np.ones(count), drawn])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.learning.replay")
    parser.add_argument("folder", type=Path, help="where the table is kept")
    folder = parser.parse_args().folder
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

    from experiments.learning.score_table import score_table
    from experiments.learning.studies import STUDIES

    table = score_table(STUDIES["explained"].config("uniform-4"), QUESTIONS, folder)
    needed = {}
    for name, (kind, size) in ARMS.items():
        replayed = replay(kind(batch_size=BUDGET // size, group_size=size), table)
        needed[name] = tokens_needed(replayed, table, resamples(QUESTIONS))
    best = min(list(ARMS)[:2], key=lambda name: needed[name][0])
    print(f"Speed-up in tokens over {best}, with 95% intervals over the questions")
    for name, own in needed.items():
        ratio, *resampled = needed[best] / own
        low, high = np.percentile(resampled, [2.5, 97.5])
        print(f"{name:28} {ratio:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
