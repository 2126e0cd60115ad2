"""Saves what each family's step gives on a mesh. JAX fixes its number of devices as it starts."""

import re
import sys
from pathlib import Path

import jax
import numpy as np

from adaroll_jax import Mesh, Model, Sampling
from adaroll_jax.model.base_model import open_model
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.paged.decoding import Slots
from adaroll_jax.sampling.paged.programs import Programs
from tests.model.families import Stepped
from tests.models import load

# The family, the mesh, the pieces of a weight, and the devices of a replica in decoding.
CASES = [
    *((x, Mesh(data=2, tensor=2), 4, 2) for x in ("qwen3_5_text", "qwen3_moe", "smollm3")),
    ("smollm3", Mesh(), 8, None),
]


def collectives_in_decoding():
    network = open_model(Model(), make_mesh(Mesh())).network
    programs = Programs(network, TokenDistribution(257), (256,), Sampling())
    weights = programs.convert_weights.lower(network.param_shapes).compile().out_info
    store, numbers = programs.empty.lower(32, 1, 16).compile().out_info, np.zeros(64, np.int32)
    slots = Slots(np.zeros((64, 2), np.int32), np.zeros((64, 6), np.uint32), *[numbers] * 5)
    text = programs.decode.lower(store, weights, slots, np.float32(1)).compile().as_text()
    assert "%while" in text
    return len(re.findall(r" (all-\w+|all-to-all|collective-\w+|reduce-scatter)(-start)?\(", text))


if __name__ == "__main__":
    assert 1 <= (count := collectives_in_decoding()) <= 4, count
    for name, mesh, pieces, sharing in CASES:
        model, params = load(Path(sys.argv[1], name), mesh, decode_tensor=sharing)
        weight = max(jax.tree.leaves(params["layers"]), key=np.size)
        assert weight.addressable_shards[0].data.size * pieces == weight.size
        np.savez(Path(sys.argv[1], f"{name}-{pieces}.npz"), *Stepped(model, params).arrays())
