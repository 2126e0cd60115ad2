"""Joining a run's processes through `jax.distributed`: by flags, or by itself on a TPU pod."""

import argparse
import contextlib
import importlib.util
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.machine import own_gpus
from adaroll_jax.base.paths import any_path

# A process that is silent for so long is dead, and the rest exit. A slow one is never silent.
SILENCE_SECONDS = 20
_GOOGLE = "0x1ae0"  # as a PCI vendor
_CPU_IN_ORDER = "--xla_cpu_enable_concurrency_optimized_scheduler=false"
_TIMEOUTS: dict[str, Any] = {
    "heartbeat_timeout_seconds": SILENCE_SECONDS,
    "shutdown_timeout_seconds": SILENCE_SECONDS,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several processes; a TPU pod needs none of these").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--num-processes", metavar="P", type=int)
    add("--process-id", metavar="I", type=int, help="from 0 to P - 1")


@contextlib.contextmanager
def joined(arguments: argparse.Namespace) -> Iterator[None]:
    """Must come before anything is computed with JAX."""
    flags = _checked_flags(arguments)
    if not flags and not _has_tpu():
        yield
        return

    if not _has_tpu():
        # A CPU's default schedule starts collectives beside a loop that has its own, and gloo
        # then takes one's message for another's. A later flag of the user's wins.
        os.environ["XLA_FLAGS"] = f"{_CPU_IN_ORDER} {os.environ.get('XLA_FLAGS', '')}"

    import jax

    from adaroll_jax.base import hosts
    from adaroll_jax.base.signals import Preempted

    jax.config.update("jax_enable_preemption_service", False)  # `train` handles SIGTERM itself
    # Without flags, a ValueError says that JAX found no pod around this machine.
    with contextlib.nullcontext() if flags else contextlib.suppress(ValueError):
        jax.distributed.initialize(**flags, **_TIMEOUTS)
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # With JAX 0.12, a start that finds programs in the cache hangs in its first collectives.
        jax.config.update("jax_enable_compilation_cache", False)
    elif jax.process_count() > 1 and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Only process 0 writes the cache, so it must be where every host can read it.
        shared = any_path(arguments.workdir) / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(shared))
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # they cannot use gs://
    try:
        yield
        hosts.gather(0)  # however slow one is: JAX's own farewell has a deadline
    except Preempted:
        hosts.gather(0)
        raise
    except (OSError, jax.errors.JaxRuntimeError, ValueError) as error:
        if "Gloo" in str(error):
            cause = first_line(error)[:120]
            remedy = "The same commands resume the run."
            _exit_at_once(f"another process has stopped ({cause}). {remedy}")
        if not isinstance(error, OSError):
            raise
        _exit_at_once(str(error))


def _exit_at_once(cause: str) -> None:
    """An ordinary exit would wait for JAX and Orbax, which wait for the process that failed."""
    print(f"adaroll: error: {cause}", file=sys.stderr, flush=True)
    time.sleep(1)  # so that the others can say why before they lose this one
    os._exit(1)


def _checked_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    address, count, index = arguments.coordinator, arguments.num_processes, arguments.process_id
    if (address, count, index) == (None, None, None):
        return {}
    if None in (address, count, index):
        raise InputError("--coordinator, --num-processes and --process-id go together: give all")
    if not (parts := re.fullmatch(r"[^\s/]+:(\d+)", address)) or not 0 < int(parts[1]) < 2**16:
        raise InputError(f"--coordinator must be HOST:PORT, as in 10.0.0.2:8476, not {address!r}")
    if not 0 <= index < count:
        raise InputError(f"--process-id must be 0 or more and below --num-processes, not {index}")
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address,  # JAX would listen on every interface
        "num_processes": count,
        "process_id": index,
        "local_device_ids": own_gpus(),
        "cluster_detection_method": "deactivate",
    }


def _has_tpu() -> bool:
    """From local files alone, so that other machines never ask a metadata server."""
    allowed = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    if not allowed or not importlib.util.find_spec("libtpu"):
        return False
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    vendors = (file.read_text().strip() for file in Path("/sys/bus/pci/devices").glob("*/vendor"))
    return bool(chips) and _GOOGLE in vendors
