"""How many pages and slots the engine has, and the short ladders of the sizes that it compiles."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Self

from adaroll_jax.base.errors import InputError
from adaroll_jax.model.network import Network
from adaroll_jax.model.sharding import row_devices
from adaroll_jax.sampling.prompts import PromptShape, round_up
from adaroll_jax.sampling.settings import USUAL_SLOTS

CPU_PAGE, ACCELERATOR_PAGE = 32, 128  # positions
MOST_SLOTS = (
    256  # of a replica. With more, a token's products take longer than reading the weights.
)
USUAL_SHARE = 0.25  # of the longest sequence: about what a running rollout has reached on average
WORKING_SHARE = 0.12  # of a device's memory, left to the programs' own arrays
HEADROOM = 2  # pages that stay free for each started job, so that a new one is not soon preempted
POOL_STEP = 1.3  # between two sizes, in what a token reads: the weights and the whole pool
FIRST_POSITIONS = 512  # that each slot has on a CPU, before the pool first grows


@dataclass(frozen=True)
class Sizes:
    """Pages and rows are counted on one replica, and bytes on one device."""

    network: Network
    prompt: PromptShape
    most_tokens: int  # of a sequence, after its prompt
    held: int | None = None  # the bytes that the run holds while it samples; None: the weights'
    slots: int = 1
    prompts: int = 1  # to keep cached once they have been used

    @functools.cached_property
    def replicas(self) -> int:
        return row_devices(self.network.decoding_mesh)

    @functools.cached_property
    def longest(self) -> int:
        """The most positions of a sequence, whose last token is never an input."""
        return max(self.prompt.longest + self.most_tokens - 1, 1)

    @functools.cached_property
    def page(self) -> int:
        return min(CPU_PAGE, self.longest) if self.network.on_cpu else ACCELERATOR_PAGE

    def pages(self, positions: int) -> int:
        return -(-positions // self.page)

    @functools.cached_property
    def rows(self) -> int:
        """The most jobs."""
        return -(-self.slots // self.replicas)

    @functools.cached_property
    def prompt_rows(self) -> int:
        """The most prompts: those that are kept, and those that are computed ahead."""
        return -(-(self.prompts + max(self.slots // 2, 2)) // self.replicas)

    @property
    def room(self) -> int | None:
        """The bytes that are left for the cache. None is no limit."""
        if not (network := self.network).memory:
            return None
        held = network.weight_bytes if self.held is None else self.held
        held += 0 if network.decodes_from_base else network.decoding_bytes
        return int((1 - WORKING_SHARE) * network.memory) - held

    @property
    def page_bytes(self) -> int:
        """The devices of a replica divide the heads, if those divide evenly."""
        shape, sharing = self.network.shape, self.network.decoding_mesh.shape["tensor"]
        heads = shape.kv_heads if shape.kv_heads % sharing else shape.kv_heads // sharing
        numbers = 2 * len(shape.layers_of_kind(False)) * heads * self.page * shape.head_size
        return numbers * self.network.dtype.itemsize

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent states."""
        delta = self.network.shape.delta
        return (
            4 * len(delta.layers) * delta.heads * delta.key_size * delta.value_size if delta else 0
        )

    @property
    def usual_bytes(self) -> int:
        """Of a running rollout on average. It has its own states, its prompt's, and a copy."""
        pages = self.pages(math.ceil(USUAL_SHARE * self.longest))
        return pages * self.page_bytes + 3 * self.state_bytes

    def with_slots(self, wanted: int | None, most: int) -> Self:
        """Those `wanted`, or else as many as fit, but no more than `most`."""
        fitting = USUAL_SLOTS
        if (room := self.room) is not None:
            fitting = min(max(room // self.usual_bytes, 1), MOST_SLOTS) * self.replicas
        return dataclasses.replace(self, slots=min(wanted or fitting, most))

    @functools.cached_property
    def most_pages(self) -> int:
        """No more than the jobs, their prompts and a shared start could ever take."""
        wanted = (self.rows + self.prompt_rows + 1) * self.pages(
            self.longest
        ) + HEADROOM * self.rows
        if (room := self.room) is None:
            return wanted
        states = (2 * self.rows + self.prompt_rows + 1) * self.state_bytes
        return min(max(room - states, 0) // self.page_bytes, wanted)

    @property
    def fewest_pages(self) -> int:
        """Those of the longest sequence, beside its prompt and the start that prompts share."""
        return sum(
            map(self.pages, (self.longest, self.prompt.longest - 1, len(self.prompt.shared)))
        )

    def check(self) -> None:
        if self.most_pages < self.fewest_pages:
            raise InputError(
                f"A device has room to cache {self.most_pages * self.page:,} tokens, and one "
                f"rollout can need {self.fewest_pages * self.page:,}. Lower "
                "Sampling.max_new_tokens or Data.max_prompt_tokens, raise Model.decode_tensor, or "
                "use LoRA."
            )

    def pool(self, pages: int) -> int:
        """The size of a pool that holds `pages`. A kernel that reads all of it needs a snug one."""
        network = self.network
        if not network.kernels.reads_live_pages:
            weights, size = network.decoding_bytes / self.page_bytes, self.most_pages
            while (smaller := int((weights + size) / POOL_STEP - weights)) >= max(pages, 1):
                size = smaller
            return size
        if not network.on_cpu:
            return self.most_pages
        least = self.rows * (self.pages(min(self.longest, FIRST_POSITIONS)) + 1)
        return min(least * round_up(math.ceil(max(pages, 1) / least)), self.most_pages)
