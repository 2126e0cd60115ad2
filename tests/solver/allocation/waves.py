"""An allocator's step, without a model."""

from typing import NamedTuple

import numpy as np

from adaroll_solver import Feedback, Outcomes, Tally, TrainingSet


class InOrder(TrainingSet):
    """Never shuffled, so that a test knows which question each group is."""

    def shuffled(self, step, count):
        return np.arange((step - 1) * count, step * count) % self.size


class Played(NamedTuple):
    tally: Tally
    outcomes: Outcomes
    state: dict
    feedback: Feedback


def play(allocator, questions, outcome, state=None, step=1, slots=None, logprobs=None):
    """`outcome(question, number)` is the verifier.

    Each wave finishes before the next is chosen. With `slots`, rollouts finish in a shuffled order.
    """
    rng, tally, running, done = np.random.default_rng(0), Tally(questions.size, step), [], []
    state = allocator.plan(allocator.init(questions) if state is None else state, questions, tally)
    while True:
        free = (slots or allocator.in_charge(state).max_in_flight) - len(running)
        running += [(x, tally.start(x)) for x in allocator.choose(state, questions, tally, free)]
        if not running:
            break
        for _ in range(1 if slots else len(running)):
            group, number = running.pop(rng.integers(len(running)) if slots else 0)
            done.append((group, number, float(outcome(tally.questions[group], number))))
            tally.finish(group, done[-1][2])
    group_id, _, success = map(np.array, zip(*sorted(done), strict=True))
    outcomes = Outcomes(group_id, success, success, np.full(len(done), questions.rollout_tokens))
    if logprobs is not None:  # of every rollout's tokens
        outcomes = outcomes._replace(logprobs=np.tile(logprobs, (len(done), 1)))
    return Played(tally, outcomes, *allocator.update(state, questions, tally, outcomes))
