"""The settings of JAX that every run wants. Each gives way to the user's own."""

import contextlib
import os
from pathlib import Path

GPU_SHARE = 0.9  # of a GPU's memory. By itself JAX takes only 75%.
CACHED_FROM_SECONDS = 0.1  # by itself JAX keeps only programs that took a second to compile
# What launchers call a process's number on its machine, and how many processes that machine has.
_LAUNCHERS = [
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
]


def prepare_jax() -> None:
    """Must come before JAX first uses a device, which is when it reads the share of a GPU."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_SHARE))
    # The optimiser's moments may wait there. It is a limit, of 64 by default, and reserves nothing.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "1024")
    is_chosen = "JAX_COMPILATION_CACHE_DIR" in os.environ  # an empty value asks for no cache
    is_chosen |= jax.config.values["jax_compilation_cache_dir"] is not None
    if is_chosen or jax.distributed.is_initialized():  # several hosts need a folder that they share
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    with contextlib.suppress(OSError):  # a read-only home only costs time
        (folder := home / "adaroll" / "compiled").mkdir(mode=0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", CACHED_FROM_SECONDS)
        compilation_cache.reset_cache()  # which may have found that there is none


def own_gpus() -> list[int] | None:
    """This process's part of the GPUs that it sees, if a launcher put several on its machine."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    seen = len(listed.split(",")) if listed else len(list(Path("/dev").glob("nvidia[0-9]*")))
    for rank, count in _LAUNCHERS:
        if rank in os.environ and count in os.environ and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
            processes = int(os.environ[count].replace("(", ",").split(",")[0])  # as in "8(x2)"
            each, own = seen // processes, int(os.environ[rank])
            if processes > 1 and each:
                return list(range(own * each, (own + 1) * each))
    return None
