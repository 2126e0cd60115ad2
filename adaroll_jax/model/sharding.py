"""The one table from arrays' axes to the (data, fsdp, tensor) mesh."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from adaroll_jax.model.lora import LARGE_NAMES

MESH_AXES = ("data", "fsdp", "tensor")

RULES = {
    "rows": ("data", "fsdp"),  # fsdp divides the batch too; only tensor shares a row's work
    "hidden": ("fsdp",),  # stored in pieces, and gathered a layer at a time
    "heads": ("tensor",),  # heads, MLP units and logits are independent of one another
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "experts": ("tensor",),
}
# A weight's trailing axes, by its module's name. The rest are small, and are replicated:
# norms, biases, routers, adapters and counters.
WEIGHT_AXES: dict[str, tuple[str | None, ...]] = {
    "embed": ("vocab", "hidden"),
    "unembed": ("vocab", "hidden"),
    "query": ("hidden", "heads"),
    "key": ("hidden", "heads"),
    "value": ("hidden", "heads"),
    "output": ("heads", "hidden"),
    "gate": ("hidden", "mlp"),
    "up": ("hidden", "mlp"),
    "down": ("mlp", "hidden"),
    "delta_input": ("hidden", "heads"),
    "delta_gate": ("hidden", "heads"),
    "delta_output": ("heads", "hidden"),
    "expert_gate": ("experts", "hidden", None),
    "expert_up": ("experts", "hidden", None),
    "expert_down": ("experts", None, "hidden"),
}
KEY_VALUE_AXES = (None, "rows", "heads")


def row_devices(mesh: Mesh) -> int:
    """How many ways a batch's rows are divided."""
    return math.prod(mesh.shape[name] for name in RULES["rows"])


def sharding(mesh: Mesh, shape: Sequence[int], axes: Sequence[str | None]) -> NamedSharding:
    """For an array whose leading axes have those names. What does not divide is replicated."""

    def spread(size: int, axis: str | None) -> tuple[str, ...] | None:
        over = tuple(name for name in RULES[axis] if mesh.shape[name] > 1) if axis else ()
        return over if over and size % math.prod(mesh.shape[name] for name in over) == 0 else None

    return NamedSharding(mesh, PartitionSpec(*map(spread, shape, axes)))


def constrain(mesh: Mesh, tree: Any, axes: Sequence[str | None]) -> Any:
    """Inside a jitted function, lays out every array of `tree` by `axes`."""
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, sharding(mesh, x.shape, axes)), tree
    )


def weight_shardings(mesh: Mesh, tree: Any, transposed: bool = False) -> Any:
    """For weights, and for any tree that holds copies of them, such as an optimiser's state.

    `transposed` says that kernels are held as [out, in].
    """

    def of(path: tuple[Any, ...], leaf: jax.Array) -> NamedSharding:
        *_, module, name = "", "", *(entry.key for entry in path if hasattr(entry, "key"))
        axes = WEIGHT_AXES.get(module, ()) if name in LARGE_NAMES else ()
        axes = axes[::-1] if transposed and name == "kernel" else axes
        if leaf.ndim < len(axes):  # a factored optimiser keeps a summary in a weight's place
            axes = ()
        return sharding(mesh, leaf.shape, (None,) * (leaf.ndim - len(axes)) + axes)

    return jax.tree.map_with_path(of, tree)


def laid_out_as(shape: jax.ShapeDtypeStruct, layout: NamedSharding) -> jax.ShapeDtypeStruct:
    return shape.update(sharding=layout)


def bytes_a_chip(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
