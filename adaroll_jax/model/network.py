"""The transformer, split once into its structure and its weights for plain `jax.jit`."""

import jax
import jax.numpy as jnp
from flax import nnx

from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.kernels import choose_kernels
from adaroll_jax.model.lora import Lora, split
from adaroll_jax.model.lora import Params as Params
from adaroll_jax.model.mesh import decoding_mesh, device_memory, fewest_that_hold
from adaroll_jax.model.settings import Model
from adaroll_jax.model.sharding import weight_shardings
from adaroll_jax.model.transformer import Transformer


class Network:
    """Everything about a model but its weights, which sampler and update take as an argument."""

    def __init__(
        self,
        shape: Architecture,
        settings: Model,
        mesh: jax.sharding.Mesh,
        memory: int | None = None,
    ) -> None:
        """`memory`, in bytes, is for devices that are only planned for, and so cannot be asked."""
        self.shape, self.mesh, self._remat = shape, mesh, settings.remat
        platform, self.memory = mesh.devices.flat[0].platform, memory or device_memory(mesh)
        self.on_cpu, self.on_tpu = platform == "cpu", platform == "tpu"
        # Otherwise a GPU adds some things up in whatever order its threads finish.
        exact = platform == "gpu" and settings.deterministic
        self.compiler_options = {"xla_gpu_exclude_nondeterministic_ops": True} if exact else None
        usual = "float32" if self.on_cpu else "bfloat16"
        self.dtype = jnp.dtype(usual if settings.dtype == "auto" else settings.dtype)
        self.lora = Lora(settings.lora_rank, settings.lora_alpha) if settings.lora_rank else None
        weight_bytes = sum(shape.weights_multiplied) * self.dtype.itemsize
        sharing = settings.decode_tensor or fewest_that_hold(weight_bytes, mesh.size, self.memory)
        self.decoding_mesh = decoding_mesh(mesh, sharing)
        kernels = choose_kernels(settings.attention, self.dtype, mesh, self.decoding_mesh)
        self._kernel, self.cache_kernel = kernels
        self._graph, state = nnx.split(nnx.eval_shape(lambda: self._build(jax.random.key(0))))
        self.param_shapes: Params = nnx.to_pure_dict(state)
        self.param_shardings: Params = weight_shardings(mesh, self.param_shapes)

    def bind(self, params: Params) -> Transformer:
        return nnx.merge(self._graph, params)

    def random_params(self, seed: int) -> Params:
        return jax.jit(self._drawn, out_shardings=self.param_shardings)(jax.random.key(seed))

    def new_adapters(self, seed: int) -> Params:
        """The adapters that `random_params` would draw, without computing the other weights."""
        layout, _ = split(self.param_shardings)
        draw = jax.jit(lambda key: split(self._drawn(key))[0], out_shardings=layout)
        return draw(jax.random.key(seed))

    def _drawn(self, key: jax.Array) -> Params:
        return nnx.to_pure_dict(nnx.state(self._build(key)))

    def _build(self, key: jax.Array) -> Transformer:
        return Transformer(
            self.shape, self.lora, self.dtype, self._remat, self._kernel, nnx.Rngs(key)
        )
