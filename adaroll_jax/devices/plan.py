"""Plans in a child process, since a compiler reads its environment once, as it loads."""

import importlib.util
import json
import os
import subprocess
import sys
from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.config.config import Config
from adaroll_jax.devices.targets import Slice, Target


def plan(config: Config, target: Target) -> dict[str, Any]:
    """Bytes a chip in each phase of a step, and whether the step `fits`."""
    environment = (
        os.environ
        | _for_its_compiler(target)
        | {
            "JAX_PLATFORMS": "cpu",
            "JAX_ENABLE_COMPILATION_CACHE": "false",  # loading from it needs the chips
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "false",
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
    )
    done = subprocess.run(
        [sys.executable, "-P", "-m", "adaroll_jax.devices.compiler"],
        input=json.dumps({"settings": config.bindings(), "topology": target.name}),
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
    )
    if done.returncode:
        raise OSError(f"the compiler stopped with status {done.returncode}: see above")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise InputError(answer["error"])
    return answer


def _for_its_compiler(target: Target) -> dict[str, str]:
    if not isinstance(target, Slice):
        if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
            raise InputError('planning needs the GPU compiler, on Linux: run pip install ".[cuda]"')
        return {"TPU_SKIP_MDS_QUERY": "1"}
    if not importlib.util.find_spec("libtpu"):
        raise InputError('planning needs the TPU compiler, on Linux: run pip install ".[tpu]"')
    return {
        "TPU_SKIP_MDS_QUERY": "1",  # with the next two, no metadata server is asked
        "TPU_ACCELERATOR_TYPE": target.accelerator_type,
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # it takes no chip, so needs no lock on them
        "TPU_LOG_DIR": "disabled",
    }
