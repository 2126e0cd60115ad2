"""Signals that would end a run, turned into a stop at one point that every process agrees on."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from adaroll_jax.base import hosts

_FATAL = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_DEFAULT_HANDLERS: dict[int, Any] = {
    **{getattr(signal, name): signal.SIG_DFL for name in _FATAL if hasattr(signal, name)},
    signal.SIGINT: signal.default_int_handler,
}


class Preempted(SystemExit):
    """Ends the program with the status that the signal itself would give."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class Signals:
    """The signal that a run has had, if any. Whatever may take long asks it whether to stop."""

    def __init__(self) -> None:
        self.received = 0  # the signal's number, on this process
        self.stopped_by: str | None = None  # its name, once every process has agreed to stop
        self._interrupts = 0  # the Ctrl-Cs so far
        self._tolerated = 1  # how many of them are only noted

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside this context a signal is only noted. A second Ctrl-C interrupts at once.

        A program's own handler is left in charge, and only the main thread can set one.
        """
        replaced = []
        if threading.current_thread() is threading.main_thread():
            replaced = [n for n, x in _DEFAULT_HANDLERS.items() if signal.getsignal(n) == x]
        for number in replaced:
            signal.signal(number, self._note)
        try:
            yield
        finally:
            for number in replaced:
                signal.signal(number, _DEFAULT_HANDLERS[number])
        self.stop_if_asked()  # one that came during the last save must still end the program

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """Around work whose interruption would lose steps. Only a third Ctrl-C interrupts it."""
        earlier, self._tolerated = self._tolerated, 2
        try:
            yield
        finally:
            self._tolerated = earlier

    def stop_if_asked(self) -> None:
        """Raises on all processes once any has had a signal."""
        if number := int(hosts.gather(self.received).max()):
            self.stopped_by = signal.Signals(number).name
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            raise Preempted(number)

    def _note(self, number: int, _: Any) -> None:
        self.received = number
        self._interrupts += number == signal.SIGINT
        if number == signal.SIGINT and self._interrupts > self._tolerated:
            raise KeyboardInterrupt


_forking = threading.local()


def _before_fork() -> None:
    """A signal that reached the child before it had its own handlers would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULT_HANDLERS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_forked_child() -> None:
    """A process that a reward forks must end when it is told to."""
    for number, default in _DEFAULT_HANDLERS.items():
        if isinstance(getattr(signal.getsignal(number), "__self__", None), Signals):
            signal.signal(number, default)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child
    )
