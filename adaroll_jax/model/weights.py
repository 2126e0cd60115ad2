"""Reads Hugging Face safetensors into the transformer's stacked float32 weights."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from adaroll_jax.checks import InputError, first_line
from adaroll_jax.model.network import Network, Params

_NAMES = {
    "embed": "model.embed_tokens",
    "unembed": "lm_head",
    "final_norm": "model.norm",
    "attention_norm": "model.layers.{}.input_layernorm",
    "query": "model.layers.{}.self_attn.q_proj",
    "key": "model.layers.{}.self_attn.k_proj",
    "value": "model.layers.{}.self_attn.v_proj",
    "output": "model.layers.{}.self_attn.o_proj",
    "mlp_norm": "model.layers.{}.post_attention_layernorm",
    "gate": "model.layers.{}.mlp.gate_proj",
    "up": "model.layers.{}.mlp.up_proj",
    "down": "model.layers.{}.mlp.down_proj",
}


class StoredWeights:
    """Safetensors files whose headers have been checked against a network."""

    def __init__(self, files: list[Path], network: Network) -> None:
        self._network = network
        self._readers: dict[str, Any] = {}
        for file in files:
            try:
                reader = safetensors.safe_open(file, framework="numpy")
            except (OSError, safetensors.SafetensorError) as error:
                raise InputError(f"{file.name} cannot be read: {first_line(error)}") from None
            self._readers |= dict.fromkeys(reader.keys(), reader)

        unused = set(self._readers)
        for path, leaf in jax.tree.leaves_with_path(network.param_shapes):
            shape = leaf.shape[1:] if _is_stacked(path) else leaf.shape
            for name in self._names(path):
                self._check(name, shape[::-1] if _is_transposed(path) else shape)
                unused.remove(name)
        # A tied model may store its head all the same, and old files hold RoPE's frequencies.
        if extra := sorted(n for n in unused if not n.endswith(("lm_head.weight", ".inv_freq"))):
            raise InputError(f"its weights hold {extra[0]}, which its config.json has no place for")

    def load(self) -> Params:
        """The weights, on the network's mesh."""

        def read(path: tuple[Any, ...], sharding: jax.sharding.Sharding) -> jax.Array:
            parts = [self._readers[name].get_tensor(name) for name in self._names(path)]
            parts = [part.T if _is_transposed(path) else part for part in parts]
            weight = np.stack(parts) if _is_stacked(path) else parts[0]
            return jax.device_put(weight.astype(np.float32, order="C"), sharding)

        return jax.tree.map_with_path(read, self._network.param_shardings)

    def _names(self, path: tuple[Any, ...]) -> list[str]:
        copies = self._network.shape.layers if _is_stacked(path) else 1
        return [f"{_NAMES[path[-2].key].format(layer)}.weight" for layer in range(copies)]

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._readers:
            raise InputError(f"its weights lack {name}")
        found = tuple(self._readers[name].get_slice(name).get_shape())
        if found != shape:
            raise InputError(f"its {name} has shape {found}, where its config.json gives {shape}")


def _is_stacked(path: tuple[Any, ...]) -> bool:
    return path[0].key == "layers"


def _is_transposed(path: tuple[Any, ...]) -> bool:
    return path[-1].key == "kernel"  # torch stores [out, in]
