"""The transformer, split once into its structure and its weights for plain `jax.jit`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.sharding import weight_shardings
from adaroll_jax.model.transformer import Transformer

Params = dict[str, Any]  # nested dictionaries of float32 arrays


class Network:
    """Everything about a model but its weights, which sampler and update take as an argument."""

    def __init__(
        self,
        shape: Architecture,
        mesh: jax.sharding.Mesh,
        *,
        dtype: str = "auto",
        remat: bool = True,
    ) -> None:
        if dtype == "auto":
            dtype = "float32" if mesh.devices.flat[0].platform == "cpu" else "bfloat16"
        self.shape, self.mesh, self.dtype, self._remat = shape, mesh, jnp.dtype(dtype), remat
        self._graph, state = nnx.split(nnx.eval_shape(lambda: self._build(jax.random.key(0))))
        self.param_shapes: Params = nnx.to_pure_dict(state)
        self.param_shardings: Params = weight_shardings(mesh, self.param_shapes)

    def bind(self, params: Params) -> Transformer:
        return nnx.merge(self._graph, params)

    def random_params(self, seed: int) -> Params:
        def init(key: jax.Array) -> Params:
            return nnx.to_pure_dict(nnx.state(self._build(key)))

        return jax.jit(init, out_shardings=self.param_shardings)(jax.random.key(seed))

    def _build(self, key: jax.Array) -> Transformer:
        return Transformer(self.shape, self.dtype, self._remat, nnx.Rngs(key))
