"""Progress on standard error: bars in a terminal or a notebook, plain lines in a log."""

import logging
import time
from collections.abc import Iterator
from typing import Any, Self

import rich.console
import rich.progress

from adaroll_jax import hosts

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10
CUT_OFF_WARNING = 0.25  # the share of a step's rollouts


class Progress:
    def __init__(self) -> None:
        self._console = rich.console.Console(
            stderr=True, markup=False, highlight=False, quiet=not hosts.is_leader()
        )
        self._has_bars = self._console.is_terminal or self._console.is_jupyter
        self._bars = rich.progress.Progress(
            "{task.description}",
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            "{task.fields[status]}",
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._has_bars,
        )
        self._statuses: dict[str, str] = {}
        self._warned_of_cut_off = False

    def __enter__(self) -> Self:
        if self._has_bars:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bars:
            self._bars.stop()

    def track(self, name: str, items: range, done: int = 0) -> Iterator[int]:
        """Yields `items` under a bar that starts at `done`."""
        total = done + len(items)
        bar = self._bars.add_task(name, total=total, completed=done, status="")
        last_line = time.monotonic()
        try:
            for count, item in enumerate(items, start=done + 1):
                yield item
                status = self._statuses.get(name, "")
                self._bars.update(bar, completed=count, status=status)
                if not self._has_bars and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                    self.say(f"{name} {count}/{total} {status}".rstrip())
                    last_line = time.monotonic()
        finally:
            self._bars.remove_task(bar)

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def show_step(self, metrics: dict[str, Any]) -> None:
        """Puts a step's figures beside the "Training" bar, and warns of what needs attention."""
        if not hosts.is_leader():
            return
        step, sizes = metrics["step"], metrics["group_sizes"]
        figure = "reward" if metrics["accuracy"] is None else "accuracy"
        status = f"{figure} {metrics[figure] or 0:.2f}, groups of {min(sizes)} to {max(sizes)}"
        if "in_play" in metrics:
            status += f", {metrics['in_play']:.0%} of the questions in play"
        elif max(sizes) > 1:
            status += f", {metrics['mixed_groups']:.0%} mixed"
        self._statuses["Training"] = status
        if metrics["grad_norm"] is None:
            logger.warning("Step %d made no update: its gradient was not finite.", step)
        if late := metrics["grading_timeouts"]:
            logger.warning(
                "Step %d: %d answers passed Data.grading_seconds, and scored 0.", step, late
            )
        if metrics["cut_off"] >= CUT_OFF_WARNING and not self._warned_of_cut_off:
            self._warned_of_cut_off = True
            logger.warning(
                "Sampling.max_new_tokens cut off %.0f%% of step %d's rollouts, which makes their "
                "questions look harder than they are. See cut_off in metrics.jsonl.",
                *(100 * metrics["cut_off"], step),
            )

    def show_evaluation(self, row: dict[str, Any]) -> None:
        self.say(f"Step {row['step']}: pass@1 {row['pass@1']:.3f}, pass@8 {row['pass@8']:.3f}")
