"""Compiles a step for devices that are not on this machine, and counts its memory.

That happens in a child process, since a compiler reads its environment once, as it loads. The
child is this module: it reads a request as JSON, and prints the plan as JSON.
"""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from typing import Any

import jax
from jax.experimental import topologies

from adaroll_jax.base.errors import InputError
from adaroll_jax.config.config import Config
from adaroll_jax.devices.largest_step import LargestStep
from adaroll_jax.devices.targets import GpuNode, Target, find_target
from adaroll_jax.grpo.trial import check_hooks
from adaroll_jax.model.base_model import shapes_of
from adaroll_jax.model.mesh import make_mesh, sampling_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.model.settings import Model


def plan(config: Config, target: Target) -> dict[str, Any]:
    """Bytes a chip in each phase of a step, and whether the step `fits`."""
    environment = {
        **os.environ,
        **_for_its_compiler(target),
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # loading from it needs the chips
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "false",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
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
    if isinstance(target, GpuNode):
        if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
            raise InputError('planning needs the GPU compiler, on Linux: run pip install ".[cuda]"')
        return {"TPU_SKIP_MDS_QUERY": "1"}
    if not importlib.util.find_spec("libtpu"):
        raise InputError('planning needs the TPU compiler, on Linux: run pip install ".[tpu]"')
    return {
        "TPU_SKIP_MDS_QUERY": "1",  # with the next two, no metadata server is asked
        "TPU_ACCELERATOR_TYPE": target.name.replace("v5e", "v5litepod"),
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # it takes no chip, so needs no lock on them
        "TPU_LOG_DIR": "disabled",
    }


def _vouch_for_cudnn() -> None:
    """JAX asks a GPU of this machine whether cuDNN can run. We have asked the absent one."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    vars(cudnn).update(check_cudnn_version=lambda: 90800, check_compute_capability=lambda _: True)


def as_planned(model: Model, target: Target) -> Model:
    """Later compilers build cuDNN's kernels only for a GPU that is present. Plain attention then
    stands in for them, and needs more memory.
    """
    lacks_cudnn = isinstance(target, GpuNode) and jax.__version_info__ >= (0, 11)
    return dataclasses.replace(model, attention="plain") if lacks_cudnn else model


def absent_devices(target: Target) -> list[jax.Device]:
    if isinstance(target, GpuNode):
        _vouch_for_cudnn()
        return topologies.get_topology_desc(
            target.name, "cuda", target_config=target.description, topology=f"1x1x{target.chips}"
        ).devices
    return topologies.get_topology_desc(
        platform="tpu",
        topology_name=f"{target.generation}:{target.grid}",
        chip_config_name="megacore" if target.cores_a_chip == 2 else "default",
        chips_per_host_bounds=(2, 2, 1) if target.chips > 1 else (1, 1, 1),
        num_slices=1,
    ).devices


def _compile_for(config: Config, target: Target) -> dict[str, Any]:
    devices, shape = absent_devices(target), shapes_of(config.model.source)
    check_hooks(config.objective)
    network, sampling = (
        Network(
            shape, as_planned(config.model, target), mesh, target.memory, stored_in_bfloat16=True
        )
        for mesh in (make_mesh(config.mesh, devices), sampling_mesh(config.mesh, devices))
    )
    step = LargestStep(config, network, sampling if config.mesh.sampling else None)
    for phase in step.phases():
        print(f"Compiling {phase} for {target.name}", file=sys.stderr, flush=True)
    peak = max(step.peaks.values())
    return {
        "topology": target.name,
        "chips": target.chips,
        "mesh": dict(network.mesh.shape),
        "decode_tensor": sampling.decoding_mesh.shape["tensor"],
        "state_bytes": step.state_bytes,
        **{f"{phase}_bytes": size for phase, size in step.peaks.items()},
        "peak_bytes": peak,
        "limit_bytes": target.memory,
        "fits": peak <= target.memory,
    }


if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        config = Config.from_bindings(request["settings"])
        answer = _compile_for(config, find_target(request["topology"]))
    except InputError as error:
        answer = {"error": str(error)}
    print("\n" + json.dumps(answer))
