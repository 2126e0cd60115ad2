"""The device mesh. One device is the mesh of size 1."""

import jax

from adaroll_jax.checks import InputError
from adaroll_jax.model.sharding import MESH_AXES
from adaroll_jax.training.settings import Mesh


def make_mesh(settings: Mesh) -> jax.sharding.Mesh:
    devices = jax.device_count()
    fsdp = settings.fsdp or max(devices // (settings.data * settings.tensor), 1)
    if settings.data * fsdp * settings.tensor != devices:
        raise InputError(
            f"Mesh: data × fsdp × tensor must be the number of devices, {devices}, "
            f"not {settings.data} × {fsdp} × {settings.tensor}"
        )
    axis_types = (jax.sharding.AxisType.Auto,) * len(MESH_AXES)
    return jax.make_mesh((settings.data, fsdp, settings.tensor), MESH_AXES, axis_types)
