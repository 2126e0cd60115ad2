"""Running a user's function under a deadline: in threads, or in the caller's own thread."""

import asyncio
import collections
import contextlib
import functools
import inspect
import math
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from adaroll_jax.base.signals import Signals

POLL_SECONDS = 0.05
STUCK_SECONDS = 2
DEFAULT_WORKERS = 256


class Overdue(BaseException):
    """A call was given up. It is not an Exception, so that the function does not catch it."""


@dataclass(eq=False)
class _Call:
    function: Callable[[], Any]
    seconds: float
    outcome: Future[Any] = field(default_factory=Future)
    deadline: float = math.inf  # set when it starts, so that queueing does not count
    task: Future[Any] | None = None  # of an async function


class Calls:
    """Runs up to `workers` calls at once. A thread that is given up is left behind and replaced.

    Nothing is waited for once `signals` has had one.
    """

    def __init__(self, workers: int | None, signals: Signals | None = None) -> None:
        self._asked_workers, self._signals = workers, signals or Signals()
        self._workers, self._threads, self._lock = workers or DEFAULT_WORKERS, 0, threading.Lock()
        self._queued: collections.deque[_Call] = collections.deque()
        self._running: set[_Call] = set()
        self._deadline: float | None = None  # of the call in the caller's thread
        self._is_watching = self._has_watcher = False

    def blocks(self, function: Any) -> bool:
        """Whether it runs in the caller's thread. Unless threads are asked for, a plain one does:
        it may set an alarm, redirect the output or hold state that is tied to its thread.
        """
        if self._asked_workers is None:
            return not any(map(inspect.iscoroutinefunction, (function, function.__call__)))
        return self._asked_workers == 0

    def start(self, call: Callable[[], Any], function: Any, seconds: float) -> Callable[[], Any]:
        """Starts a `call` of the user's `function`, unless that `blocks`.

        What is returned gives its result, or raises what the function did, or `Overdue`.
        """
        if self.blocks(function):
            return functools.partial(self._here, call, seconds)
        self._queued.append(queued := _Call(call, seconds))
        self._add_threads()
        return functools.partial(self._result, queued)

    def _here(self, function: Callable[[], Any], seconds: float) -> Any:
        """Calls it now. The deadline holds only inside `watching`."""
        if self._signals.received:
            raise Overdue
        try:
            self._deadline = time.monotonic() + seconds
            return _awaited(_Call(function, seconds))
        finally:
            self._deadline = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Only a signal can stop the main thread. SIGALRM is left to the function itself.

        A thread sends the signal to a call that waits. The kernel's timer sends it to one that
        computes, since that may never let a thread run, as in a backtracking regex.
        """
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or not hasattr(signal, "SIGVTALRM"):
            yield
            return

        def give_up(*_: object) -> None:
            if self._is_overdue():
                raise Overdue

        earlier = signal.signal(signal.SIGVTALRM, give_up)
        timer = signal.setitimer(signal.ITIMER_VIRTUAL, 10 * POLL_SECONDS, 10 * POLL_SECONDS)
        with self._lock:
            if not self._has_watcher:
                threading.Thread(target=self._watch, daemon=True).start()
            self._is_watching = self._has_watcher = True
        try:
            yield
        finally:
            self._is_watching = False
            signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
            # By default, a signal that is still on its way would end the program.
            signal.signal(signal.SIGVTALRM, earlier if callable(earlier) else lambda *_: None)

    def close(self) -> None:
        """Gives up every call that has not finished."""
        with self._lock:
            self._queued.clear()
        self._give_up(before=math.inf)

    def _is_overdue(self) -> bool:
        deadline, signalled = self._deadline, self._signals.received > 0
        return deadline is not None and (time.monotonic() > deadline or signalled)

    def _watch(self) -> None:
        """It lingers, since starting a thread takes longer than many a reward does."""
        while True:
            time.sleep(POLL_SECONDS)
            with self._lock:
                if not self._is_watching:
                    self._has_watcher = False
                    return
            if self._is_overdue() and (main := threading.main_thread().ident):
                signal.pthread_kill(main, signal.SIGVTALRM)

    def _add_threads(self) -> None:
        while self._queued and self._threads < self._workers:
            with self._lock:
                self._threads += 1
            # A daemon, so that a function that hangs cannot hold up the program's exit.
            threading.Thread(target=self._work, name="adaroll-reward", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queued:
                    self._threads -= 1
                    return
                call = self._queued.popleft()
                call.deadline = time.monotonic() + call.seconds
                self._running.add(call)
            try:
                settle = functools.partial(call.outcome.set_result, _awaited(call))
            except BaseException as error:
                settle = functools.partial(call.outcome.set_exception, error)
            with self._lock:
                if call not in self._running:
                    return
                self._running.remove(call)
            settle()

    def _result(self, call: _Call) -> Any:
        while not call.outcome.done():
            if self._signals.received:
                raise Overdue
            if not wait([call.outcome], POLL_SECONDS).done:
                self._give_up(before=time.monotonic())
                self._add_threads()
        return call.outcome.result()

    def _give_up(self, before: float) -> None:
        with self._lock:
            overdue = {call for call in self._running if call.deadline < before}
            self._running -= overdue
            self._threads -= len(overdue)
        for call in overdue:
            call.outcome.set_exception(Overdue())
            if call.task:
                call.task.cancel()
        if any(call.task for call in overdue):
            drop_loop_if_stuck()


def awaited(function: Callable[[], Any]) -> Any:
    """Calls a plain or an async function, with no deadline."""
    return _awaited(_Call(function, math.inf))


def on_event_loop(result: Awaitable[Any]) -> Future[Any]:
    async def finish() -> Any:
        try:
            return await result
        except SystemExit as error:  # which would end the loop
            raise RuntimeError(f"SystemExit: {error}") from error

    with _STARTING_LOOP:
        return asyncio.run_coroutine_threadsafe(finish(), _event_loop())


def _awaited(call: _Call) -> Any:
    result = call.function()
    if not inspect.isawaitable(result):
        return result
    call.task = on_event_loop(result)
    try:
        return call.task.result()
    finally:
        call.task.cancel()


def drop_loop_if_stuck() -> None:
    """An async function that blocks would otherwise hold up every later one."""
    with _STARTING_LOOP:
        answer = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _event_loop())
        if not wait([answer], STUCK_SECONDS).done:
            _event_loop.cache_clear()


_STARTING_LOOP = threading.Lock()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a user's async client is bound to the first loop that it meets."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="adaroll-async", daemon=True).start()
    return loop
