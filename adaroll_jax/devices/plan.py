"""Compiles a step for devices that are not on this machine, and counts its memory.

That happens in a child process, since a compiler reads its environment once, as it loads. The
child is this module: it reads a request as JSON, and prints the plan as JSON.
"""

import dataclasses
import importlib.util
import json
import math
import os
import subprocess
import sys
from typing import Any

import jax
from jax.experimental import topologies

from adaroll_jax.base.errors import InputError
from adaroll_jax.config.config import Config
from adaroll_jax.devices.estimate import estimate
from adaroll_jax.devices.largest_step import LargestStep
from adaroll_jax.devices.targets import GpuNode, Target, find_target
from adaroll_jax.grpo.experience import Shapes
from adaroll_jax.grpo.packing import rows_that_fit
from adaroll_jax.grpo.trial import check_hooks
from adaroll_jax.model.attention import LONGEST_MASKED
from adaroll_jax.model.base_model import shapes_of
from adaroll_jax.model.kernels import CUDNN, choose_kernels, cudnn_calls
from adaroll_jax.model.mesh import make_mesh, sampling_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.model.settings import Model
from adaroll_jax.model.sharding import bytes_a_chip, row_devices
from adaroll_jax.runs.stored_model import teacher_config


def plan(config: Config, target: Target, mean_length: int | None = None) -> dict[str, Any]:
    """Bytes a chip in each phase of a step, whether it `fits`, and an `estimate` of its time."""
    request = {"settings": config.bindings(), "topology": target.name, "mean_length": mean_length}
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
        input=json.dumps(request),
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
    """Later compilers build cuDNN's kernels only for a GPU that is present. The loop over blocks
    then stands in for them, since it keeps the same arrays.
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


def _compile_for(config: Config, target: Target, mean_length: int | None) -> dict[str, Any]:
    devices, shape = absent_devices(target), shapes_of(config.model.source)
    check_hooks(config.objective)
    network, sampling = (
        Network(
            shape, as_planned(config.model, target), mesh, target.memory, stored_in_bfloat16=True
        )
        for mesh in (make_mesh(config.mesh, devices), sampling_mesh(config.mesh, devices))
    )
    teacher = None
    if config.teacher.source:
        own = as_planned(teacher_config(config).model, target)
        its_shape = shapes_of(own.source, "Teacher.source")
        teacher = Network(its_shape, own, network.mesh, target.memory, is_frozen=True)
    step = LargestStep(config, network, sampling if config.mesh.sampling else None, teacher)
    if (mean_length or 0) > step.shapes.tokens:
        raise InputError(f"--mean-length cannot pass the limit of {step.shapes.tokens} tokens")
    for phase in step.phases():
        print(f"Compiling {phase} for {target.name}", file=sys.stderr, flush=True)
    kernels = choose_kernels(config.model.attention, network.dtype, shape.head_size, devices[0])
    if kernels.names[0] == CUDNN and config.model.deterministic:
        step.peaks["update"] += _workspace(network, step.shapes)
    peak, sizes, on_host = max(step.peaks.values()), step.sizes, step.descent.moments_on_host
    moments = 2 * bytes_a_chip(step.descent.shapes.params)
    moved = on_host * moments * config.optimizer.updates * config.optimizer.minibatches
    mean = mean_length or math.ceil(step.shapes.tokens / 3)
    has_room = sizes.most_pages >= sizes.fewest_pages
    worst = max(step.peaks, key=step.peaks.__getitem__) if peak > target.memory else "decode"
    return {
        "topology": target.name,
        "chips": target.chips,
        "mesh": dict(network.mesh.shape),
        "decode_tensor": sampling.decoding_mesh.shape["tensor"],
        "kernels": dict(zip(("update", "decode"), kernels.names, strict=True)),
        "slots": sizes.slots,
        "cached_tokens": sizes.most_pages * sizes.page * sizes.replicas,
        "moments_on_host": on_host,
        "state_bytes": step.state_bytes,
        "teacher_bytes": step.teacher_bytes,
        **{f"{phase}_bytes": size for phase, size in step.peaks.items()},
        "peak_bytes": peak,
        "limit_bytes": target.memory,
        "fits": (fits := has_room and peak <= target.memory),
        "advice": [] if fits else advice(config, worst, network, sampling),
        "estimate": estimate(network, sizes, step.shapes, target, mean, moved, teacher),
    }


def _workspace(network: Network, shapes: Shapes) -> int:
    """The most that cuDNN's deterministic backward pass takes, which no compiler reports."""
    shape, tensor = network.shape, network.mesh.shape["tensor"]
    if max(shapes.tokens, shapes.prompt.longest) <= LONGEST_MASKED:
        return 0
    parts = 1 if shape.kv_heads % tensor else tensor
    rows = rows_that_fit(network, shapes.tokens, shapes.prompt.longest) // row_devices(network.mesh)
    width = shapes.prompt.longest + shapes.tokens
    return cudnn_calls(max(rows, 1), shape.heads // parts, shape.kv_heads // parts, width)[1]


def advice(config: Config, phase: str, network: Network, sampling: Network) -> list[str]:
    """The changes that would leave less in memory during that phase."""
    model, is_update = config.model, phase == "update"
    helps = {
        "keep Model.remat on": is_update and not model.remat,
        "set Optimizer.micro_batch = None": is_update and config.optimizer.micro_batch,
        "set Sampling.slots = None": not is_update and config.sampling.slots,
        "set Model.dtype = 'auto'": model.dtype == "float32",
        "set Run.lag = 0": config.run.lag,
        "set Objective.kl = 0": config.objective.kl and not model.lora_rank,
        "lower Mesh.data": config.mesh.data > 1,
        "raise Mesh.tensor": is_update and row_devices(network.mesh) > 1,
        "raise Model.decode_tensor": not is_update and row_devices(sampling.decoding_mesh) > 1,
        "set Model.lora_rank": not model.lora_rank,
        "choose a smaller Teacher.source": config.teacher.source,
        "lower Sampling.max_new_tokens": True,
    }
    return [change for change, does_help in helps.items() if does_help]


if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        config = Config.from_bindings(request["settings"])
        answer = _compile_for(config, find_target(request["topology"]), request["mean_length"])
    except InputError as error:
        answer = {"error": str(error)}
    print("\n" + json.dumps(answer))
