"""The child process of `plan`: reads a request as JSON, and prints the plan as JSON."""

import json
import sys
from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.config.components import check_objective
from adaroll_jax.config.config import Config
from adaroll_jax.devices.absent_devices import absent_devices
from adaroll_jax.devices.largest_step import LargestStep
from adaroll_jax.devices.targets import Target, find_target
from adaroll_jax.model.base_model import shapes_of
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network


def compile_for(config: Config, target: Target) -> dict[str, Any]:
    mesh = make_mesh(config.mesh, absent_devices(target))
    check_objective(config.objective)
    network = Network(shapes_of(config.model.source), config.model, mesh, memory=target.memory)
    step = LargestStep(config, network)
    for phase in step.phases():
        print(f"Compiling {phase} for {target.name}", file=sys.stderr, flush=True)
    peak = max(step.peaks.values())
    return {
        "topology": target.name,
        "chips": target.chips,
        "mesh": dict(mesh.shape),
        "decode_tensor": network.decoding_mesh.shape["tensor"],
        "state_bytes": step.state_bytes,
        **{f"{phase}_bytes": size for phase, size in step.peaks.items()},
        "peak_bytes": peak,
        "limit_bytes": target.memory,
        "fits": peak <= target.memory,
    }


if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        answer = compile_for(
            Config.from_bindings(request["settings"]), find_target(request["topology"])
        )
    except InputError as error:
        answer = {"error": str(error)}
    print("\n" + json.dumps(answer))
