"""SIGTERM, turned into a stop at one point that every process agrees on."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from adaroll_jax import hosts


class Preempted(SystemExit):
    """Ends the program with the status that SIGTERM itself would give."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextlib.contextmanager
def deferred_sigterm() -> Iterator[Callable[[], None]]:
    """Gives a function that raises `Preempted` on all processes once any has had the signal.

    A program's own handler is left in charge, and only the main thread can set one.
    """
    signalled: list[int] = []

    def stop_if_asked() -> None:
        if hosts.gather(len(signalled)).any():
            raise Preempted

    main = threading.current_thread() is threading.main_thread()
    if ours := main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _: signalled.append(number))
    try:
        yield stop_if_asked
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    stop_if_asked()  # one that came during the last save must still end the program
