"""A program, since the number of devices is fixed when JAX starts."""

import re
import sys

import chex
import jax
import numpy as np

from adaroll_jax import Mesh, Model, Objective, Sampling
from adaroll_jax.model.base_model import open_model
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.sharding import MESH_AXES
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.slots.programs import Programs
from tests.grpo import naive
from tests.grpo.test_loss import gradient_of
from tests.models import WORDS, make_sampler, sample


def results(mesh, pieces, decode_tensor=None):
    model = open_model(Model(source=sys.argv[1], decode_tensor=decode_tensor), mesh)
    params = model.load_params()
    weight = max(jax.tree.leaves(params["layers"]), key=np.size)
    assert weight.addressable_shards[0].data.size * pieces == weight.size
    sampler = make_sampler(model, TokenDistribution(len(WORDS)), slots=8)
    prompts = [[0, 4, 5, 6, 7, 8, 9, 9, 3, *ids] for ids in naive.PROMPTS]  # with a shared start
    padded, rollouts = sample(sampler, params, prompts, 3, room=3)
    step = gradient_of(
        model.network, Objective(name="dapo", kl=0.1 * ("brief" not in sys.argv)), micro_batch=8
    )
    gradient = step(
        params, params, naive.random_batch([7, 1, 2, 5])._replace(prompts=padded).experience()
    )[:2]
    return jax.device_get((rollouts.tokens, rollouts.logprobs, gradient))


def collectives_in_decoding():
    network = open_model(Model(), make_mesh(Mesh())).network
    programs = Programs(network, TokenDistribution(257), (256,), Sampling())
    weights = programs.convert_weights.lower(network.param_shapes).compile().out_info
    pool = programs.empty.lower(64, 32).compile().out_info
    text = programs.decode.lower(pool, weights, np.float32(1)).compile().as_text()
    assert "%while" in text
    return len(re.findall(r" (all-\w+|all-to-all|collective-\w+|reduce-scatter)(-start)?\(", text))


if __name__ == "__main__":
    meshes = [(Mesh(data=2, tensor=2), 4, 2), (Mesh(), 8, None)]
    if "brief" in sys.argv:
        meshes.pop()
    else:
        assert 1 <= (count := collectives_in_decoding()) <= 4, count
    one = results(jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1, 1)), MESH_AXES), pieces=1)
    for mesh, pieces, sharing in meshes:
        many = results(make_mesh(mesh), pieces, sharing)
        chex.assert_trees_all_close(
            many, one, atol=1e-4 if "brief" in sys.argv else 1e-5, rtol=1e-4
        )
