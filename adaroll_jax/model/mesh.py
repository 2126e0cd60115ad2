"""The device meshes: one for training, and one for decoding. One device is the mesh of size 1."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils

from adaroll_jax.base.errors import InputError
from adaroll_jax.model.settings import Mesh
from adaroll_jax.model.sharding import MESH_AXES

DECODING_SHARE = 0.25  # the most of a device's memory that decoding's copy of the weights takes


def make_mesh(settings: Mesh, over: Sequence[jax.Device] | None = None) -> jax.sharding.Mesh:
    """The mesh that learns, by default from the devices of every process."""
    sampling = sampling_devices(settings, over)
    devices = [device for device in over or jax.devices() if device not in sampling]
    fsdp = settings.fsdp or max(len(devices) // (settings.data * settings.tensor), 1)
    sizes = (settings.data, fsdp, settings.tensor)
    if math.prod(sizes) != len(devices):
        raise InputError(
            f"Mesh: data × fsdp × tensor must be the number of devices that learn, {len(devices)}, "
            f"not {settings.data} × {fsdp} × {settings.tensor}"
        )
    # A slice is a TPU slice or a GPU node. The network between slices is slow, so it goes to the
    # axes that talk least: data first, and tensor last.
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
        return jax.sharding.Mesh(grid, MESH_AXES)
    between: list[int] = []
    for size in sizes:
        between.append(math.gcd(size, slices // math.prod(between)))
    within = [size // part for size, part in zip(sizes, between, strict=True)]
    grid = mesh_utils.create_hybrid_device_mesh(
        within, between, devices, allow_split_physical_axes=True
    )
    return jax.sharding.Mesh(grid, MESH_AXES)


def sampling_devices(settings: Mesh, over: Sequence[jax.Device] | None = None) -> list[jax.Device]:
    """The last few of each process, so that weights reach them without crossing the network."""
    of_process: dict[int, list[jax.Device]] = {}
    for device in over or jax.devices():
        of_process.setdefault(device.process_index, []).append(device)
    each, left = divmod(settings.sampling, len(of_process))
    if left or any(each >= len(own) for own in of_process.values()):
        raise InputError(
            f"Mesh.sampling = {settings.sampling} must take as many devices from each process, and "
            f"leave it one to learn. The processes have {list(map(len, of_process.values()))}."
        )
    return [device for own in of_process.values() for device in own[len(own) - each :]]


def sampling_mesh(settings: Mesh, over: Sequence[jax.Device] | None = None) -> jax.sharding.Mesh:
    if not (devices := sampling_devices(settings, over)):
        return make_mesh(settings, over)
    return jax.sharding.Mesh(np.reshape(devices, (1, -1, 1)), MESH_AXES)


def decoding_mesh(mesh: jax.sharding.Mesh, tensor: int) -> jax.sharding.Mesh:
    """The same devices in the same order, as replicas of `tensor` devices. Nothing is gathered."""
    if mesh.size % tensor:
        raise InputError(
            f"Model.decode_tensor = {tensor} must divide the number of devices, {mesh.size}"
        )
    return jax.sharding.Mesh(mesh.devices.reshape(-1, 1, tensor), MESH_AXES)


def fewest_that_hold(weight_bytes: int, devices: int, memory: int | None) -> int:
    """How many devices of `memory` bytes share a replica for decoding. None is no limit."""
    divisors = (n for n in range(1, devices + 1) if devices % n == 0)
    fit = (n for n in divisors if memory is None or weight_bytes <= n * DECODING_SHARE * memory)
    return next(fit, devices)


def device_memory(mesh: jax.sharding.Mesh) -> int | None:
    """The bytes that JAX may use on a device, in whole GiB so that hosts agree. None on a CPU."""
    limit = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    return limit and round(limit / 2**30) * 2**30
