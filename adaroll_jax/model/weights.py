"""The stacked weights: from Hugging Face's safetensors, back to them, and a checksum."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from adaroll_jax.base.errors import InputError
from adaroll_jax.model import lora
from adaroll_jax.model.adapter import PREFIX, StoredAdapter, factor_names
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.tensors import open_tensors

_NAMES = {
    "embed": "model.embed_tokens",
    "unembed": "lm_head",
    "final_norm": "model.norm",
    "attention_norm": "model.layers.{}.input_layernorm",
    "query": "model.layers.{}.self_attn.q_proj",
    "key": "model.layers.{}.self_attn.k_proj",
    "value": "model.layers.{}.self_attn.v_proj",
    "query_norm": "model.layers.{}.self_attn.q_norm",
    "key_norm": "model.layers.{}.self_attn.k_norm",
    "output": "model.layers.{}.self_attn.o_proj",
    "mlp_norm": "model.layers.{}.post_attention_layernorm",
    "gate": "model.layers.{}.mlp.gate_proj",
    "up": "model.layers.{}.mlp.up_proj",
    "down": "model.layers.{}.mlp.down_proj",
    "router": "model.layers.{}.mlp.gate",
    "expert_gate": "model.layers.{}.mlp.experts.{}.gate_proj",
    "expert_up": "model.layers.{}.mlp.experts.{}.up_proj",
    "expert_down": "model.layers.{}.mlp.experts.{}.down_proj",
    "delta_input": "model.layers.{}.linear_attn.in_proj_qkv",
    "delta_gate": "model.layers.{}.linear_attn.in_proj_z",
    "delta_rate": "model.layers.{}.linear_attn.in_proj_b",
    "delta_decay": "model.layers.{}.linear_attn.in_proj_a",
    "delta_convolution": "model.layers.{}.linear_attn.conv1d",
    "delta_forgetting": "model.layers.{}.linear_attn",
    "delta_norm": "model.layers.{}.linear_attn.norm",
    "delta_output": "model.layers.{}.linear_attn.out_proj",
}
_GEMMA_NAMES = _NAMES | {
    "attended_norm": "model.layers.{}.post_attention_layernorm",
    "mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
    "mlp_output_norm": "model.layers.{}.post_feedforward_layernorm",
}


class StoredWeights:
    """Safetensors files whose headers have been checked against a network."""

    def __init__(
        self,
        files: list[Path],
        network: Network,
        adapter: StoredAdapter | None = None,
        *,
        merging: bool = True,
    ) -> None:
        """The `adapter` is merged into the weights, or else becomes the network's own."""
        self._network, self._adapter, self._merging = network, adapter, merging
        self._files = [file.absolute() for file in files]
        self._open()

    def _open(self) -> dict[str, Any]:
        """The readers are not kept, since every page that they have read would stay resident."""
        readers = open_tensors(self._files)
        for name, stored in readers.items():
            if (dtype := stored.get_dtype()) not in ("F32", "BF16", "F16", "F64"):
                raise InputError(f"its {name} is quantised ({dtype}); use the unquantised model")

        shapes = {name: tuple(x.get_shape()) for name, x in readers.items()}
        expected = stored_shapes(self._network)
        for name, shape in expected.items():
            if name not in shapes:
                raise InputError(f"its weights lack {name}")
            if shapes[name] != shape:
                raise InputError(
                    f"its {name} has shape {shapes[name]}, where its config.json gives {shape}"
                )
        unused = shapes.keys() - expected.keys()
        # A tied model may store its head all the same, and old files hold RoPE's frequencies.
        if extra := sorted(n for n in unused if not n.endswith(("lm_head.weight", ".inv_freq"))):
            raise InputError(f"its weights hold {extra[0]}, which its config.json has no place for")
        if self._adapter:
            self._adapter.check(shapes)
        return readers

    def load(self, seed: int = 0) -> Params:
        """The weights, on the network's mesh. `seed` draws the adapters, if it has any."""
        network, readers = self._network, self._open()

        def read(path: KeyPath, leaf: Any, sharding: jax.sharding.Sharding) -> jax.Array:
            """A host reads only what its devices hold."""
            piece = partial(self._read_piece, readers, path, leaf)
            return jax.make_array_from_callback(leaf.shape, sharding, piece)

        layout = network.param_shapes, network.param_shardings
        if self._adapter and not self._merging:
            return jax.tree.map_with_path(read, *layout)
        base = jax.tree.map_with_path(read, *map(_base, layout))
        return lora.join(network.new_adapters(seed), base) if network.lora else base

    def _read_piece(
        self, readers: dict[str, Any], whole_path: KeyPath, leaf: Any, index: tuple[slice, ...]
    ) -> np.ndarray:
        path = whole_path[:3]
        names = _names(path, self._network)
        if self._adapter and path[-1].key in lora.ADAPTER_NAMES:
            which = lora.ADAPTER_NAMES.index(path[-1].key)
            return np.stack([self._adapter.factor(x, which, leaf.shape[1:]) for x in names])[index]
        if whole_path[3:]:  # one layer of an unstacked kernel
            names = names[whole_path[-1].idx, ...]
        leading: Any = (*index[: names.ndim], ...)
        names, within = names[leading], index[names.ndim :]
        within = within[::-1] if _is_transposed(path) else within
        parts = [readers[x][within] for x in names.flat]
        if self._adapter and self._merging:
            parts = [self._adapter.merged(*x, within) for x in zip(names.flat, parts, strict=True)]
        parts = [part.T if _is_transposed(path) else part for part in parts]
        return np.array(parts, leaf.dtype, order="C").reshape(names.shape + parts[0].shape)


def stored_shapes(network: Network) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor that the model's files hold, by its name."""
    shapes: dict[str, tuple[int, ...]] = {}
    stacked = jax.eval_shape(lora.restacked, _base(network.param_shapes))
    for path, leaf in jax.tree.leaves_with_path(stacked):
        shape = leaf.shape[(names := _names(path, network)).ndim :]
        shapes |= dict.fromkeys(names.flat, shape[::-1] if _is_transposed(path) else shape)
    return shapes


def is_in_bfloat16(files: list[Path]) -> bool:
    """Whether all the matrices are."""
    matrices = (x for x in open_tensors(files).values() if len(x.get_shape()) == 2)
    return all(x.get_dtype() == "BF16" for x in matrices)


def has_own_head(files: list[Path]) -> bool:
    """Whether the files hold an output head that differs from the embedding."""
    readers, names = open_tensors(files), [f"{_NAMES[x]}.weight" for x in ("embed", "unembed")]
    if not all(name in readers for name in names):
        return False
    embedding, head = (readers[name] for name in names)
    rows = head.get_shape()[0]
    parts = (slice(start, min(start + 4096, rows)) for start in range(0, rows, 4096))
    same_shape = embedding.get_shape() == head.get_shape()
    return not (same_shape and all(np.array_equal(embedding[x], head[x]) for x in parts))


def hugging_face_tensors(network: Network, params: Params) -> Iterator[tuple[str, np.ndarray]]:
    """Each weight under its stored name and in its stored layout, with adapters merged in."""
    for path, leaf in jax.tree.leaves_with_path(_base(params), lora.is_unstacked):
        parts = np.asarray(lora.restacked(leaf), np.float32)
        if network.lora and _is_transposed(path) and path[-2].key in network.lora.targets:
            a, b = (np.asarray(params["layers"][path[-2].key][x]) for x in lora.ADAPTER_NAMES)
            parts = parts + network.lora.scale * (a @ b)
        for index, name in np.ndenumerate(_names(path, network)):
            yield name, parts[index].T if _is_transposed(path) else parts[index]


def peft_tensors(
    network: Network, params: Params, prefixes: Sequence[str]
) -> dict[str, np.ndarray]:
    """The adapters under PEFT's names and in its layout, without the layers that have none."""
    tensors: dict[str, np.ndarray] = {}
    for module, factors in lora.split(params)[0]["layers"].items():
        path = tuple(map(jax.tree_util.DictKey, ("layers", module, "kernel")))
        stacks = (np.asarray(factors[name]) for name in lora.ADAPTER_NAMES)
        for weight, a, b in zip(_names(path, network), *stacks, strict=True):
            for prefix in prefixes if a.any() else ():
                names = factor_names(PREFIX + prefix + weight.removeprefix("model."))
                tensors |= dict(zip(names, (a.T, b.T), strict=True))
    return tensors


def checksum(weights: Any, *, rounded: bool = False) -> str:
    """Computed where the weights are, and the same on any mesh. `rounded` is to bfloat16."""
    return hashlib.sha256(np.asarray(_sums(weights, rounded)).astype("<u4").tobytes()).hexdigest()


@partial(jax.jit, static_argnums=1)
def _sums(weights: Params, rounded: bool) -> jax.Array:
    """For each array, a sum of its bits and indices mixed. Integers add up alike in any order."""

    def of(x: jax.Array) -> jax.Array:
        # An optimiser's state may be on the host, and hold a key or narrower numbers.
        x = jax.device_put(x, jax.memory.Space.Device)
        x = jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        x = x if x.dtype.itemsize == 4 else x.astype(jnp.float32)
        x = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7) if rounded else x
        mixed = jax.lax.bitcast_convert_type(x, jnp.uint32)
        for axis in range(x.ndim):
            mixed = (mixed ^ (mixed >> 16)) * np.uint32(0x9E3779B1)
            mixed += jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
        return ((mixed ^ (mixed >> 15)) * mixed).sum(dtype=jnp.uint32)

    return jnp.array(list(map(of, jax.tree.leaves(lora.restacked(weights)))), jnp.uint32)


def _base(tree: Params) -> Params:
    return lora.split(tree)[1] or tree


def _names(path: KeyPath, network: Network) -> np.ndarray:
    """Of the stored tensors that make up an array, with its axes of layers and of experts."""
    shape, (module, own) = network.shape, (entry.key for entry in path[-2:])
    kind = "weight" if own in (*lora.LARGE_NAMES, *lora.ADAPTER_NAMES, "scale") else own
    pattern = f"{(_GEMMA_NAMES if shape.gemma_layers else _NAMES)[module]}.{kind}"
    axes = [shape.layers_with(module)] if path[0].key == "layers" else []
    if shape.routing and own == "kernels":
        axes.append(list(range(shape.routing.experts)))
    names = [pattern.format(*index) for index in itertools.product(*axes)]
    return np.array(names, object).reshape(list(map(len, axes)))


def _is_transposed(path: KeyPath) -> bool:
    return path[-1].key in ("kernel", "kernels")  # torch stores [out, in]
