"""Keeping a second run out of a folder: a lock on a disk, and a lease in a bucket."""

import contextlib
import itertools
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import tensorstore

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.paths import BUCKET, in_bucket, naming

RENEW_SECONDS = 10.0
STALE_RENEWALS = 3  # a lease that misses so many is a dead run's


@contextlib.contextmanager
def occupy(folder: Path) -> Iterator[Callable[[], None]]:
    """Makes the folder. Gives a function that raises if another run has since taken it."""
    with contextlib.ExitStack() as stack:
        try:
            if in_bucket(folder):
                confirm = stack.enter_context(_lease(folder / ".lease"))
            else:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(folder / ".lock").acquire(blocking=False))
                confirm = _always_held
        except filelock.Timeout:
            raise _in_use(folder) from None
        except OSError as error:
            cause = error.strerror or first_line(error.__cause__ or error)
            raise InputError(f"cannot write to {folder}: {cause}") from None
        yield confirm


@contextlib.contextmanager
def _lease(path: Path) -> Iterator[Callable[[], None]]:
    """An object that its holder keeps changing. Only changes count, so no clocks are compared."""
    lease, released = _SharedObject(path), threading.Event()
    holder = uuid.uuid4().hex.encode()

    def held() -> tensorstore.KvStore.ReadResult:
        if not (seen := lease.read()).value.startswith(holder):
            raise _in_use(path.parent)
        return seen

    def confirm() -> None:
        with contextlib.suppress(OSError):  # a passing fault is no reason to end a run
            held()

    def renew() -> None:
        for count in itertools.count():
            if released.wait(RENEW_SECONDS):
                return
            with contextlib.suppress(OSError, InputError):  # `confirm` reports a lost lease
                lease.replace(held(), b"%b %d" % (holder, count))

    earlier = lease.read()
    for _ in range(STALE_RENEWALS):
        if not earlier.value:
            break
        time.sleep(RENEW_SECONDS)
        if (later := lease.read()).value not in (earlier.value, b""):
            raise _in_use(path.parent)
        earlier = later
    lease.replace(earlier, holder)
    held()
    renewing = threading.Thread(target=renew, name="adaroll-lease", daemon=True)
    renewing.start()
    try:
        yield confirm
    finally:
        released.set()
        renewing.join()
        with contextlib.suppress(OSError, InputError):  # one that is left only delays the next run
            lease.replace(held(), None)


class _SharedObject:
    """An object that several runs may write. etils has no conditional write; TensorStore does."""

    def __init__(self, path: Path) -> None:
        self._path = path
        bucket, _, self._name = os.fspath(path).removeprefix(BUCKET).partition("/")
        # The default of 32 retries would hold up a step for a quarter of an hour.
        context = {"gcs_request_retries": {"max_retries": 3}}
        with naming(path, "open"):
            spec = {"driver": "gcs", "bucket": bucket, "context": context}
            self._store = tensorstore.KvStore.open(spec).result()

    def read(self) -> tensorstore.KvStore.ReadResult:
        """The value is empty if there is no such object."""
        with naming(self._path, "read"):
            return self._store.read(self._name).result()

    def replace(self, seen: tensorstore.KvStore.ReadResult, value: bytes | None) -> None:
        """Does nothing if the object has changed since it was `seen`. None deletes it."""
        with naming(self._path):
            self._store.write(self._name, value, if_equal=seen.stamp.generation).result()


def _always_held() -> None:
    """The system keeps a lock for as long as its process lives."""


def _in_use(folder: Path) -> InputError:
    return InputError(f"another run is using {folder}: wait for it, or choose another folder")
