"""Devices that JAX can compile for, though they are not on this machine."""

import jax
from jax.experimental import topologies

from adaroll_jax.devices.targets import GIB, GpuNode, Target


def absent_devices(target: Target) -> list[jax.Device]:
    if isinstance(target, GpuNode):
        return topologies.get_topology_desc(
            target.name, "cuda", target_config=_described(target), topology=f"1x1x{target.chips}"
        ).devices
    return topologies.get_topology_desc(
        platform="tpu",
        topology_name=f"{target.generation}:{target.grid}",
        chip_config_name="megacore" if target.cores_a_chip == 2 else "default",
        chips_per_host_bounds=(2, 2, 1) if target.chips > 1 else (1, 1, 1),
        num_slices=1,
    ).devices


def _described(gpu: GpuNode) -> str:
    """XLA's GpuTargetConfigProto. The rates only steer its choice of fusions, and are typical."""
    return f"""
    platform_name: "CUDA"
    device_description_str: "{gpu.model}"
    dnn_version_info {{ major: 9 minor: 8 }}
    gpu_device_info {{
        cuda_compute_capability {{ major: {gpu.capability[0]} minor: {gpu.capability[1]} }}
        core_count: {gpu.multiprocessors}
        device_memory_size: {int(gpu.gib * GIB)}
        shared_memory_per_core: {gpu.shared_kib * 1024}
        shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
        shared_memory_per_block: 49152
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        fpus_per_core: 128 clock_rate_ghz: 1.7
        memory_bandwidth: 2000000000000 l2_cache_size: 41943040
    }}"""
