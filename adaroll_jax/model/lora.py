"""Low-rank adapters (LoRA): a linear layer computes x·W + scale·x·A·B, and only A and B learn."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from adaroll_jax.model.architecture import Architecture

Params = dict[str, Any]  # nested dictionaries of arrays
ADAPTER_NAMES = ("lora_a", "lora_b")
LARGE_NAMES = ("kernel", "kernels", "embedding")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unstacked:
    """A frozen kernel with an array for each layer, so that decoding needs no copy of it.

    A scan copies each layer out of a stack anyway, so choosing it from these costs no more.
    """

    layers: tuple[jax.Array, ...]

    def __getitem__(self, layer: int) -> jax.Array:
        return self.layers[layer]


def is_unstacked(x: object) -> bool:
    return isinstance(x, Unstacked)


def layer_of(layers: Params, shape: Architecture, number: int) -> Params:
    """One layer's weights, from the stacks of the modules that it has."""
    return {
        module: jax.tree.map(itemgetter(own.index(number)), weights, is_leaf=is_unstacked)
        for module, weights in layers.items()
        if number in (own := shape.layers_with(module))
    }


def restacked(tree: Any) -> Any:
    def stacked(x: Any) -> Any:
        return jnp.stack(x.layers) if is_unstacked(x) else x

    return jax.tree.map(stacked, tree, is_leaf=is_unstacked)


@dataclass(frozen=True)
class Lora:
    """The rank and scale of the low-rank adapters."""

    rank: int
    alpha: float
    targets: tuple[str, ...]  # the linear maps that have one

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def split(params: Params, names: Sequence[str] = ADAPTER_NAMES) -> tuple[Params, Params | None]:
    """The weights that learn, and those that are frozen: None without adapters.

    Other `names` divide the weights into those that have one, and the rest.
    """
    flat = traverse_util.flatten_dict(params)
    adapters = {path: x for path, x in flat.items() if path[-1] in names}
    if not adapters:
        return params, None
    base = {path: x for path, x in flat.items() if path not in adapters}
    return traverse_util.unflatten_dict(adapters), traverse_util.unflatten_dict(base)


def join(learned: Params, frozen: Params | None) -> Params:
    if frozen is None:
        return learned
    flat = traverse_util.flatten_dict(frozen) | traverse_util.flatten_dict(learned)
    return traverse_util.unflatten_dict(flat)
