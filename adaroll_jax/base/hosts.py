"""What the processes of one run tell each other. Each must make the same calls in the same order.

With one process, none of these touches a device.
"""

import contextlib
import contextvars
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import ArrayLike

from adaroll_jax.base.errors import InputError

T = TypeVar("T")
_MESSENGERS = contextvars.ContextVar[Sequence[jax.Device]]("messengers", default=())


def is_leader() -> bool:
    """The process that writes the run's files and reports progress."""
    return jax.process_index() == 0


def gather(own: ArrayLike) -> np.ndarray:
    """[processes, ...], from 32-bit values of the same shape on each."""
    if jax.process_count() == 1:
        return np.asarray(own)[None]
    if not (devices := _MESSENGERS.get()):
        return np.asarray(multihost_utils.process_allgather(np.asarray(own)))
    mesh = jax.sharding.Mesh(devices, "process")
    divided, whole = (jax.NamedSharding(mesh, x) for x in (jax.P("process"), jax.P()))
    each = jax.make_array_from_process_local_data(divided, np.asarray(own)[None])
    return np.asarray(jax.jit(_same, out_shardings=whole)(each).addressable_data(0))


@contextlib.contextmanager
def talking_through(devices: Sequence[jax.Device]) -> Iterator[None]:
    """Sends messages over one of `devices` on each process, since the others are busy."""
    one_each = {device.process_index: device for device in devices}
    earlier = _MESSENGERS.set([one_each[process] for process in sorted(one_each)])
    try:
        yield
    finally:
        _MESSENGERS.reset(earlier)


def _same(x: jax.Array) -> jax.Array:
    return x


def gather_json(own: T) -> list[T]:
    if jax.process_count() == 1:
        return [own]
    text = json.dumps(own).encode()
    width = 2 ** int(gather(len(text)).max()).bit_length()  # few shapes to compile
    return [json.loads(row.tobytes()) for row in gather(np.frombuffer(text.ljust(width), np.uint8))]


def from_each(action: Callable[[], T]) -> list[T]:
    """Each process's result of `action`, as JSON. A failure on any is raised on all."""
    try:
        result = action()
    except (Exception, SystemExit) as error:
        gather_json({"is_input": isinstance(error, InputError), "failure": str(error)})
        vars(error)["is_shared"] = True
        raise
    answers: list[dict[str, Any]] = gather_json({"result": result})
    for process, answer in enumerate(answers):
        if "failure" in answer:
            kind = InputError if answer["is_input"] else OSError
            failure = kind(f"on process {process}: {answer['failure']}")
            vars(failure)["is_shared"] = True
            raise failure
    return [answer["result"] for answer in answers]


def is_shared(failure: BaseException) -> bool:
    """Whether every process is known to be raising, so that they can still act together."""
    return jax.process_count() == 1 or "is_shared" in vars(failure)


def together(action: Callable[[], T]) -> T:
    """This process's result of `action`. A failure on any is raised on all."""
    results = []
    from_each(lambda: results.append(action()))
    return results[0]


def on_leader(action: Callable[[], T]) -> T:
    """Every process waits for it, and gets its result (as JSON) or its failure."""
    return from_each(lambda: action() if is_leader() else None)[0]  # type: ignore[return-value]
