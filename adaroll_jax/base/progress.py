"""Progress on standard error: bars in a terminal or a notebook, plain lines in a log."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import rich.console
import rich.progress
import rich.table

from adaroll_jax.base import hosts
from adaroll_jax.base.errors import printable

SECONDS_BETWEEN_LINES = 10
CUT_OFF_WARNING = 0.25  # the share of a step's rollouts


class Progress:
    """Only the leading process shows anything."""

    def __init__(self) -> None:
        self._console = rich.console.Console(
            stderr=True, markup=False, highlight=False, quiet=not hosts.is_leader()
        )
        self._has_bars = self._console.is_terminal or self._console.is_jupyter
        self._bars = rich.progress.Progress(
            "{task.description}",
            rich.progress.BarColumn(20),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            # A column of its own wraps, where the default one would cut a long status off.
            rich.progress.TextColumn(
                "{task.fields[status]}", markup=False, table_column=rich.table.Column()
            ),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._has_bars,
        )
        self.statuses: dict[str, str] = {}  # what is shown beside each bar, by its name

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bars:
            self._bars.stop()

    def track(self, name: str, items: range, done: int = 0) -> Iterator[int]:
        """Yields `items` under a bar that starts at `done`."""
        counts, total = itertools.count(done), done + len(items)
        return self.follow(name, items, lambda: (next(counts), total))

    def follow(
        self, name: str, items: Iterable[int], position: Callable[[], tuple[int, int]]
    ) -> Iterator[int]:
        """`position` gives what is done and the total, at the start and after each item."""
        count, total = position()
        bar = self._bars.add_task(name, total=total, completed=count, status="")
        last_line = time.monotonic()
        try:
            for item in items:
                yield item
                count, total = position()
                status = printable(self.statuses.get(name, ""))
                self._bars.update(bar, completed=count, total=total, status=status)
                if not self._has_bars and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                    self.say(f"{name} {count}/{total} {status}".rstrip())
                    last_line = time.monotonic()
        finally:
            self._bars.remove_task(bar)

    def say(self, line: str) -> None:
        # A closed terminal or pipe must not end a run. For a pipe, rich raises SystemExit.
        with contextlib.suppress(OSError, SystemExit):
            line = printable(line).encode(errors="backslashreplace").decode()
            self._console.print(line, soft_wrap=True)
