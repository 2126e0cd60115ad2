"""Where a step's time goes. Nothing is ever decided by it."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import Self

import jax


class Stopwatch:
    """Adds up the seconds of named phases."""

    def __init__(self) -> None:
        self.seconds = collections.defaultdict[str, float](float)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """Adds the block's time, less that of phases inside it, to `phase`. Names it in a trace."""
        started, counted = time.perf_counter(), sum(self.seconds.values())
        with jax.profiler.TraceAnnotation(phase):
            yield
        inside = sum(self.seconds.values()) - counted
        self.seconds[phase] += time.perf_counter() - started - inside


def seconds_covered(
    spans: list[tuple[float, float]], since: float = -math.inf, until: float = math.inf
) -> float:
    """The length of the spans' union, since one function's trace holds those that it calls."""
    total, reached = 0.0, since
    for start, end in sorted(spans):
        total += max(min(end, until) - max(start, reached), 0)
        reached = max(reached, end)
    return total


class CompileTimer:
    """Times this thread's tracing, lowering and compiling while the context is open."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._spans: list[tuple[float, float]] = []

    def __enter__(self) -> Self:
        jax.monitoring.register_event_time_span_listener(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._note)

    @property
    def seconds(self) -> float:
        return seconds_covered(self._spans)

    def _note(self, event: str, start_time: float, end_time: float, **_: str | int) -> None:
        # Another thread's compiling, such as the solver's, does not hold the step up.
        if event.startswith("/jax/core/compile/") and threading.get_ident() == self._thread:
            self._spans.append((start_time, end_time))
