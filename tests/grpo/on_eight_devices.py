"""A program, since the number of devices is fixed when JAX starts."""

import sys

import chex
import jax
import numpy as np

from adaroll_jax import Mesh, Model, Objective
from adaroll_jax.model.base_model import open_model
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.sharding import MESH_AXES
from adaroll_jax.sampling.distribution import TokenDistribution
from tests.grpo import naive
from tests.grpo.test_loss import gradient_of
from tests.models import WORDS, make_sampler, sample


def results(mesh, pieces):
    model = open_model(Model(source=sys.argv[1]), mesh)
    params = model.load_params()
    weight = params["layers"]["up"]["kernel"]
    assert weight.addressable_shards[0].data.size * pieces == weight.size
    sampler = make_sampler(model, TokenDistribution(len(WORDS)), slots=8)
    prompts = [[0, 4, 5, 6, 7, 8, 9, 9, 3, *ids] for ids in naive.PROMPTS]  # with a shared start
    padded, rollouts = sample(sampler, params, prompts, 3, room=3)
    step = gradient_of(model.network, Objective(name="dapo", kl=0.1), micro_batch=8)
    gradient = step(params, params, naive.random_batch([7, 1, 2, 5])._replace(prompts=padded))[:2]
    return jax.device_get((rollouts.tokens, rollouts.logprobs, gradient))


if __name__ == "__main__":
    one = results(jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1, 1)), MESH_AXES), pieces=1)
    for mesh, pieces in [(Mesh(), 8), (Mesh(data=2, tensor=2), 4)]:
        chex.assert_trees_all_close(results(make_mesh(mesh), pieces), one, atol=1e-5, rtol=1e-4)
