"""The TPU slices, under Cloud TPU's names, and the nodes of GPUs that can be planned for."""

import math
from typing import NamedTuple

from adaroll_jax.base.errors import check_name
from adaroll_jax.base.machine import GPU_SHARE

GIB = 2**30
_FLAT = ["1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"]
_CUBIC = ["2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8"]


class Slice(NamedTuple):
    """A TPU slice: its generation, its chips and their memory."""

    generation: str
    grid: str
    cores_a_chip: int  # a slice's name counts cores
    memory: int  # bytes a chip, less what the runtime keeps
    bandwidth: float  # bytes a second, as published
    matmul: float  # operations a second in bfloat16, as published

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.grid.split("x")))

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.chips * self.cores_a_chip}"


SLICES = {
    x.name: x
    for generation, grids, cores, gib, *rates in (
        ("v4", _CUBIC, 2, 30.75, 1200e9, 275e12),
        ("v5e", _FLAT, 1, 15.75, 819e9, 197e12),
        ("v5p", _CUBIC, 2, 95.74, 2765e9, 459e12),
        ("v6e", _FLAT, 1, 31.24, 1640e9, 918e12),
    )
    for x in (Slice(generation, grid, cores, int(gib * GIB), *rates) for grid in grids)
}


class GpuNode(NamedTuple):
    """One machine's GPUs, as far as the compiler and the estimate need to know them."""

    model: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int  # of a multiprocessor
    gib: float
    bandwidth: float  # these two are as for a `Slice`
    matmul: float
    chips: int = 1

    @property
    def name(self) -> str:
        return self.model if self.chips == 1 else f"{self.model}-{self.chips}"

    @property
    def memory(self) -> int:
        return int(GPU_SHARE * self.gib * GIB)

    @property
    def description(self) -> str:
        """XLA's GpuTargetConfigProto. The rates are typical, and only steer its fusions."""
        return f"""
        platform_name: "CUDA"
        device_description_str: "{self.model}"
        dnn_version_info {{ major: 9 minor: 8 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {self.capability[0]} minor: {self.capability[1]} }}
            core_count: {self.multiprocessors}
            device_memory_size: {int(self.gib * GIB)}
            shared_memory_per_core: {self.shared_kib * 1024}
            shared_memory_per_block_optin: {(self.shared_kib - 1) * 1024}
            shared_memory_per_block: 49152
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            fpus_per_core: 128 clock_rate_ghz: 1.7
            memory_bandwidth: 2000000000000 l2_cache_size: 41943040
        }}"""


GPU_NODES = {
    x.name: x
    for gpu in (
        GpuNode("h100", (9, 0), 132, 228, 79.6, 3350e9, 989e12),
        GpuNode("h200", (9, 0), 132, 228, 140.4, 4800e9, 989e12),
        GpuNode("a100-80gb", (8, 0), 108, 164, 80, 2039e9, 312e12),
        GpuNode("a100-40gb", (8, 0), 108, 164, 40, 1555e9, 312e12),
        GpuNode("l4", (8, 9), 58, 100, 22.5, 300e9, 121e12),
        GpuNode("rtx4090", (8, 9), 128, 100, 24, 1008e9, 165e12),
    )
    for x in (gpu._replace(chips=count) for count in (1, 2, 4, 8))
}
Target = Slice | GpuNode


def find_target(name: str) -> Target:
    name = name.lower().replace("v5litepod", "v5e")
    targets: dict[str, Target] = {**SLICES, **GPU_NODES}
    check_name("--topology", name, targets)
    return targets[name]
