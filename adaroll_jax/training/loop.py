"""The training loop: collect, learn, and keep the books. Fine-tuning and RL both run in it."""

from adaroll_jax.base.progress import Progress
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.training.bookkeeping import Bookkeeper
from adaroll_jax.training.steps import Steps


def run_loop(steps: Steps, state: RunState, books: Bookkeeper, progress: Progress) -> None:
    """Takes `state` to its last step, which `books` then holds."""
    numbers = range(state.step + 1, books.last_step + 1)
    with books.saving_on_failure():
        books.begin(state)
        for number in progress.track(books.title, numbers, state.step):
            if books.is_last():
                break
            with books.profiling(number):
                collected = steps.collect(state)
                with books.signals.shielded():  # the update consumes the last whole state
                    state, metrics = steps.learn(state, collected)
                    books.log(state, metrics, collected.rollouts)
            books.end_step(metrics, collected.rollouts)
