"""Writes the text of a step's programs, as compiled for an absent H100, to a folder."""

import dataclasses
import sys
from pathlib import Path

from adaroll_jax import load_config
from adaroll_jax.devices.largest_step import LargestStep
from adaroll_jax.devices.plan import absent_devices, as_planned
from adaroll_jax.devices.rehearsal import Rehearsal
from adaroll_jax.devices.targets import find_target
from adaroll_jax.model.base_model import shapes_of
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network


def write(folder, *settings):
    """Qwen2.5-1.5B with two of its layers, which are all alike. With settings, only decoding."""

    def only_the_large_ones(self, traced, given):
        is_large = traced.fun_name == "decode" or (traced.fun_name == "add_bundle" and not settings)
        if is_large and not (file := folder / traced.fun_name).exists():  # the longest come first
            file.write_text(traced.lower().compile().as_text())
        return traced.out_info, 0

    Rehearsal._compile = only_the_large_ones
    config, target = load_config("qwen2.5-1.5b-math", settings), find_target("h100")
    shape = dataclasses.replace(shapes_of(config.model.source), layers=2)
    mesh = make_mesh(config.mesh, absent_devices(target))
    network = Network(
        shape, as_planned(config.model, target), mesh, target.memory, stored_in_bfloat16=True
    )
    list(LargestStep(config, network).phases())


if __name__ == "__main__":
    write(Path(sys.argv[1]), *sys.argv[2:])
