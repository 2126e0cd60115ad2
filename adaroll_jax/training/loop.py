"""The training loop: collect, learn, and keep the books. Fine-tuning and RL both run in it."""

import itertools

from adaroll_jax.base.progress import Progress
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.training.bookkeeping import Bookkeeper
from adaroll_jax.training.steps import Steps


def run_loop(steps: Steps, state: RunState, books: Bookkeeper, progress: Progress) -> None:
    """Takes `state` to its last step, which `books` then holds."""
    with books.saving_on_failure():
        books.begin(state)
        for number in progress.follow(books.title, itertools.count(state.step + 1), books.position):
            if books.is_last():
                break
            with books.profiling(number):
                collected = steps.collect(state)
                with books.signals.shielded():  # the update consumes the last whole state
                    state, metrics = steps.learn(state, collected)
                    books.log(state, metrics, collected.rollouts)
            books.end_step(metrics, collected.rollouts)
