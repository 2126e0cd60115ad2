"""Signals that would end a run, turned into a stop at one point that every process agrees on."""

import signal
import threading
from collections.abc import Callable
from typing import Any, Self

from adaroll_jax.base import hosts

_DEFAULT_HANDLERS: dict[int, Any] = {
    getattr(signal, name): handler
    for name, handler in (
        ("SIGTERM", signal.SIG_DFL),
        ("SIGHUP", signal.SIG_DFL),
        *((name, signal.SIG_DFL) for name in ("SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")),
        ("SIGINT", signal.default_int_handler),
    )
    if hasattr(signal, name)
}


class Preempted(SystemExit):
    """Ends the program with the status that the signal itself would give."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class DeferredSignals:
    """Inside this context a signal is only noted. A second Ctrl-C interrupts at once.

    A program's own handler is left in charge, and only the main thread can set one.
    `on_preemption` is called just before `Preempted` is raised.
    """

    def __init__(self, on_preemption: Callable[[], None] = lambda: None) -> None:
        self._on_preemption = on_preemption
        self.received = 0  # the signal's number, on this process
        self.stopped_by: str | None = None  # its name, once every process has agreed to stop
        self._replaced: list[int] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._replaced = [n for n, x in _DEFAULT_HANDLERS.items() if signal.getsignal(n) == x]
        for number in self._replaced:
            signal.signal(number, self._note)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for number in self._replaced:
            signal.signal(number, _DEFAULT_HANDLERS[number])
        if failure is None:
            self.stop_if_asked()  # one that came during the last save must still end the program

    def stop_if_asked(self) -> None:
        """Raises on all processes once any has had a signal."""
        if number := int(hosts.gather(self.received).max()):
            self.stopped_by = signal.Signals(number).name
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            self._on_preemption()
            raise Preempted(number)

    def _note(self, number: int, _: Any) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
