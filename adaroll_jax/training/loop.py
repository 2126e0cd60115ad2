"""The training loop: collect, learn, and keep the books."""

from collections.abc import Callable, Sequence
from typing import Any

from adaroll_jax.base.progress import Progress
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.training.bookkeeping import Bookkeeper
from adaroll_jax.training.steps import Ahead, InTurn
from adaroll_jax.training.trainer import Trainer


def run_loop(
    trainer: Trainer,
    state: RunState,
    books: Bookkeeper,
    callbacks: Sequence[Callable[..., Any]],
    progress: Progress,
) -> None:
    """Takes a run from `state` to its end."""
    steps = Ahead(trainer) if trainer.config.run.lag else InTurn(trainer)
    numbers = range(state.step + 1, trainer.config.run.steps + 1)
    with books.saving_on_failure():
        books.begin(state, callbacks)
        for number in progress.track("Training", numbers, state.step):
            if books.is_last():
                break
            with books.journal.profiling(number):
                collected = steps.collect(state)
                with trainer.signals.shielded():  # the update consumes the last whole state
                    state, metrics = steps.learn(state, collected)
                    books.log(state, metrics, collected.rollouts)
            books.end_step(metrics, collected.rollouts)
