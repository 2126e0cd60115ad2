"""A stand-in for `jax.jit` that compiles each program, runs none, and counts the memory."""

import re
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adaroll_jax.model.sharding import bytes_a_chip, sharding

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Planned:
    """An array that would be on the devices. To the host it reads as ones."""

    def __init__(self, described: jax.ShapeDtypeStruct) -> None:
        self.described, self.shape = described, described.shape

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.ones(self.shape, self.described.dtype)

    def __float__(self) -> float:
        return 1.0


class Rehearsal:
    """Memory is followed as it is on a device: an array is freed once it is donated or dropped."""

    def __init__(self, mesh: jax.sharding.Mesh) -> None:
        self.phase = ""
        self.peaks: dict[str, int] = {}  # bytes a chip, by phase
        self._everywhere = sharding(mesh, (), ())
        self._alive = weakref.WeakSet[Planned]()

    def hold(self, shapes: Any) -> Any:
        """Planned arrays of these shapes and shardings."""
        arrays = jax.tree.map(lambda x: Planned(self._described(x)), shapes)
        self._alive.update(jax.tree.leaves(arrays))
        return arrays

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        program = jax.jit(function, **options)
        static, donated = (
            np.atleast_1d(options.get(f"{x}_argnums", ())).tolist() for x in ("static", "donate")
        )
        compiled: dict[Any, tuple[Any, int]] = {}

        def call(*arguments: Any) -> Any:
            given = [
                x if index in static else jax.tree.map(self._described, x)
                for index, x in enumerate(arguments)
            ]
            leaves, structure = jax.tree.flatten(given)
            if (key := (*leaves, structure)) not in compiled:
                arrays = [x for index, x in enumerate(given) if index not in static]
                compiled[key] = self._compile(program.trace(*given), bytes_a_chip(arrays))
            outputs, own = compiled[key]
            beside = set(self._alive) - set(_planned(arguments))
            peak = own + bytes_a_chip([x.described for x in beside])
            self.peaks[self.phase] = max(self.peaks.get(self.phase, 0), peak)
            self._alive -= _planned([arguments[index] for index in donated])
            return self.hold(outputs)

        return call

    def _compile(self, traced: Any, given: int) -> tuple[Any, int]:
        """Its outputs, and its peak with its arguments."""
        try:
            compiled = traced.lower().compile()
        except jax.errors.JaxRuntimeError as error:
            if not (found := re.search(r"space hbm\. Used ([\d.]+)(\w?) of", str(error))):
                raise
            return traced.out_info, int(float(found[1]) * _UNITS[found[2]])
        sizes = compiled.memory_analysis()
        peak = max(sizes.argument_size_in_bytes, given)  # the compiler drops unused ones
        peak += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        peak += sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
        outputs = jax.tree.map(
            lambda x, layout: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout),
            compiled.out_info,
            compiled.output_shardings,
        )
        return outputs, peak

    def _described(self, x: Any) -> jax.ShapeDtypeStruct:
        """What the host passes in goes to every chip."""
        if isinstance(x, Planned):
            return x.described
        if isinstance(x, jax.ShapeDtypeStruct) and x.sharding:
            return x
        kind = jax.dtypes.canonicalize_dtype(jax.typeof(x).dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(np.shape(x), kind, sharding=self._everywhere)


def _planned(tree: Any) -> list[Planned]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, Planned)]
