"""Worker processes for `algebra`. A thread that hangs cannot be stopped, and a process can."""

import json
import os
import queue
import selectors
import subprocess
import sys
import tempfile
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

from adaroll_jax.maths.verdict import Formulas

START_SECONDS = 120


class _Worker:
    """A fresh interpreter: a fork would copy JAX's threads, and a spawn would rerun __main__."""

    def __init__(self, deadline: float) -> None:
        command = [sys.executable, "-P", "-m", "adaroll_jax.maths.algebra", str(deadline)]
        paths = os.pathsep.join(filter(None, sys.path))
        # A fixed hash seed, since the order of SymPy's sets can decide what it manages to prove.
        environment = os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": paths}
        with tempfile.TemporaryFile() as errors:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                env=environment,
            )
            self.stop = weakref.finalize(self, _stop, self.process)
            if self._reply(START_SECONDS) != b"ready":
                self.stop()
                errors.seek(0)
                cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise OSError(f"the maths grader did not start: {cause or 'it gave no reason'}")

    def ask(self, formulas: Formulas, deadline: float) -> int | None:
        """None, with the process stopped, if it does not reply in time or dies."""
        assert self.process.stdin
        self.process.stdin.write(json.dumps(formulas).encode() + b"\n")
        if reply := self._reply(deadline):
            return int(reply)
        self.stop()
        return None

    def _reply(self, seconds: float) -> bytes:
        assert self.process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            return self.process.stdout.readline().strip() if selector.select(seconds) else b""


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process:  # closes its pipes, and waits
        process.kill()


class Workers:
    """Each starts when it is first needed, and ends with this object. Any thread may `submit`."""

    def __init__(self, count: int, deadline: float) -> None:
        self._deadline, self._closed = deadline, False
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="adaroll-grader")
        self._started: list[_Worker] = []
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def submit(self, formulas: Formulas) -> Future[int | None]:
        """1 if they are equal, 0 if they are not, and None if the deadline passes."""
        return self._threads.submit(self._compare, formulas)

    def close(self) -> None:
        """Gives up what is still to do, which would otherwise hold up the interpreter's exit."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._closed = True
        for worker in self._started.copy():
            worker.process.kill()  # if another thread is in its `ask`, that returns
        while not self._idle.empty():
            self._idle.get().stop()

    def _compare(self, formulas: Formulas) -> int | None:
        try:
            while (worker := self._idle.get_nowait()).process.poll() is not None:
                worker.stop()
                self._started.remove(worker)
        except queue.Empty:
            self._started.append(worker := _Worker(self._deadline))
        if self._closed:  # while it was starting
            worker.stop()
            return None
        equal = worker.ask(formulas, self._deadline)
        self._idle.put(worker)
        return equal
