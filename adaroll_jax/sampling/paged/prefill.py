"""Computes the tokens that sequences' caches lack, in passes of a few shapes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adaroll_jax.data.rollout import padded
from adaroll_jax.model.network import Params
from adaroll_jax.model.sharding import row_devices
from adaroll_jax.sampling.paged.pool import Cached, Pool
from adaroll_jax.sampling.paged.programs import Programs
from adaroll_jax.sampling.paged.sizes import Sizes
from adaroll_jax.sampling.paged.store import Pass
from adaroll_jax.sampling.prompts import round_up

# The last is a pass's tokens on a device: enough for matrix products to run at full speed.
CPU_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256, 512)
ACCELERATOR_WIDTHS = (32, 128, 512, 2048)
CONTEXT_TOKENS = 8192  # that a pass copies out of a device's pages, unless one row has more


class Piece(NamedTuple):
    """A cache that is to hold `tokens`, and has the pages for them."""

    cached: Cached
    tokens: Sequence[int]

    @property
    def lacking(self) -> int:
        return len(self.tokens) - self.cached.length


class Shape(NamedTuple):
    """Of a pass."""

    rows: int  # of each replica
    width: int
    pages: int  # of the context that each row reads

    @classmethod
    def holding(cls, sizes: Sizes, tokens: int, context: int, most_rows: int) -> "Shape":
        widths = CPU_WIDTHS if sizes.network.on_cpu else ACCELERATOR_WIDTHS
        width = next((n for n in widths if n >= tokens), widths[-1])
        pages = context and 4 ** math.ceil(math.log2(sizes.pages(context)) / 2)
        pages = min(pages, sizes.pages(sizes.longest))
        rows = round_up(math.ceil(widths[-1] / width))
        rows = min(rows, max(CONTEXT_TOKENS // max(pages * sizes.page, 1), 1))
        # The pass runs on the mesh that learns, which divides the rows its own way.
        unit = math.lcm(row_devices(sizes.network.mesh), sizes.replicas) // sizes.replicas
        return cls(unit * min(rows, math.ceil(most_rows / unit / sizes.replicas)), width, pages)


def prefill(
    programs: Programs, params: Params, pool: Pool, pieces: list[Piece], most_rows: int
) -> None:
    """Like lengths go together. A pass has no more rows than would hold `most_rows` pieces."""
    sizes = pool.sizes
    pool.synced()
    while pieces := sorted((x for x in pieces if x.lacking), key=lambda x: -x.lacking):
        context = max(x.cached.length for x in pieces)
        shape = Shape.holding(sizes, pieces[0].lacking, context, most_rows)
        rows: list[Piece] = []
        for replica in range(sizes.replicas):
            own = [x for x in pieces if x.cached.replica == replica][: shape.rows]
            rows += own + [Piece(Cached(replica, 0), ())] * (shape.rows - len(own))
        counts = [min(x.lacking, shape.width) for x in rows]
        numbers = [(x.length, count, x.state) for (x, _), count in zip(rows, counts, strict=True)]
        at, count, state = np.array(numbers, np.int32).T
        new = [ids[x.length : x.length + shape.width] for x, ids in rows]
        tokens = padded(new, width=shape.width, dtype=np.int32)
        table = padded([x.pages for x, _ in rows], width=sizes.pages(sizes.longest), dtype=np.int32)

        earlier = programs.read(pool.store, table[:, : shape.pages], state) if context else None
        computed = programs.prefill(params, tokens, at, count, earlier)
        pool.store = programs.write(pool.store, computed, Pass(tokens, at, count, table, state))
        del earlier, computed  # before the next pass makes its own
        for (cached, _), added in zip(rows, counts, strict=True):
            cached.length += added
