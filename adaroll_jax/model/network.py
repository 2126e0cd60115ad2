"""The transformer, split once into its structure and its weights for plain `jax.jit`."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from adaroll_jax.base.errors import InputError
from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.kernels import choose_kernels, on_each_device
from adaroll_jax.model.lora import LARGE_NAMES, Lora, Unstacked, split
from adaroll_jax.model.lora import Params as Params
from adaroll_jax.model.mesh import decoding_mesh, device_memory, fewest_that_hold
from adaroll_jax.model.modules import Maker
from adaroll_jax.model.settings import LORA_TARGETS, Model
from adaroll_jax.model.sharding import bytes_a_chip, laid_out_as, weight_shardings
from adaroll_jax.model.transformer import Transformer

_CPU_OPTIONS: dict[str, bool | int | str] = {
    # The products' library would also take the sums, and is many times slower at some of them.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Without this, the optimiser copies its moments before it updates them.
    "xla_cpu_copy_insertion_use_region_analysis": True,
}


class Network:
    """Everything about a model but its weights, which sampler and update take as an argument."""

    def __init__(
        self,
        shape: Architecture,
        settings: Model,
        mesh: jax.sharding.Mesh,
        memory: int | None = None,
        *,
        stored_in_bfloat16: bool = False,
        is_frozen: bool = False,
    ) -> None:
        """`memory`, in bytes, is for devices that are only planned for, and so cannot be asked.

        One that `is_frozen` neither learns nor decodes, as a teacher does not.
        """
        self.shape, self.mesh, self.remat = shape, mesh, settings.remat
        platform, self.memory = mesh.devices.flat[0].platform, memory or device_memory(mesh)
        self.on_cpu = platform == "cpu"
        self.compiler_options = {"cpu": _CPU_OPTIONS, "gpu": _gpu_options(settings)}.get(platform)
        usual = "float32" if self.on_cpu else "bfloat16"
        self.dtype = jnp.dtype(usual if settings.dtype == "auto" else settings.dtype)
        targets = tuple(LORA_TARGETS[name] for name in settings.lora_targets or LORA_TARGETS)
        rank = settings.lora_rank
        self.lora = Lora(rank, settings.lora_alpha, targets) if rank else None
        weight_bytes = sum(shape.weights_multiplied) * self.dtype.itemsize
        sharing = settings.decode_tensor or fewest_that_hold(weight_bytes, mesh.size, self.memory)
        self.decoding_mesh = decoding_mesh(mesh, sharing)
        self.decoding_bytes = weight_bytes // sharing  # of decoding's weights, on a device
        device = mesh.devices.flat[0]
        self.kernels = choose_kernels(settings.attention, self.dtype, shape.head_size, device)
        # Frozen weights take no small updates, so bfloat16 ones are held as they are stored.
        self.has_narrow_base = bool(self.lora) and stored_in_bfloat16 and self.dtype == jnp.bfloat16
        self._is_frozen = is_frozen
        self._graph, state = nnx.split(nnx.eval_shape(lambda: self._build(jax.random.key(0))))
        self.param_shapes: Params = jax.eval_shape(self._narrowed, nnx.to_pure_dict(state))
        self.param_shardings: Params = weight_shardings(mesh, self.param_shapes)
        for name in settings.lora_targets:
            if LORA_TARGETS[name] not in self.param_shapes["layers"]:
                raise InputError(f"it has no {name} that takes an adapter")

    @property
    def weight_bytes(self) -> int:
        """On a device."""
        return bytes_a_chip(jax.tree.map(laid_out_as, self.param_shapes, self.param_shardings))

    @property
    def decodes_from_base(self) -> bool:
        """Whether decoding reads the frozen weights where they lie, and needs no copy of them."""
        return self.has_narrow_base and self.mesh.size == 1 and not self.on_cpu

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
        return self._narrowed(nnx.to_pure_dict(nnx.state(self._build(key))))

    def _narrowed(self, params: Params) -> Params:
        def held(path: tuple[jax.tree_util.DictKey, ...], x: jax.Array) -> jax.Array | Unstacked:
            if path[-1].key not in LARGE_NAMES or not (self.has_narrow_base or self._is_frozen):
                return x
            x = x.astype(self.dtype)
            return Unstacked(tuple(x)) if path[0].key == "layers" and not self._is_frozen else x

        return jax.tree.map_with_path(held, params)

    def _build(self, key: jax.Array) -> Transformer:
        make = Maker(self.shape, self.lora, self.dtype, nnx.Rngs(key))
        kernel = partial(on_each_device, self.kernels.causal, self.mesh)
        return Transformer(make, self.remat, kernel, self.mesh)


def _gpu_options(settings: Model) -> dict[str, bool | int | str]:
    # XLA would join the weights of products that share an input, again for every decoded token.
    options: dict[str, bool | int | str] = {"xla_gpu_dot_merger_threshold_mb": 0}
    if settings.deterministic:  # or a GPU adds some things up in the order that its threads finish
        options["xla_gpu_exclude_nondeterministic_ops"] = True
        # XLA then tunes nothing, and cuBLAS is faster than Triton with an untuned tile.
        options["xla_gpu_enable_triton_gemm"] = False
    return options
