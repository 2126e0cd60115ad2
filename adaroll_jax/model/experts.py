"""A mixture of experts that drops no token, and computes only the experts that were chosen.

Each choice of an expert by a token is a row. The rows are sorted by expert, and a loop takes them a
tile at a time. So the work is that of the rows and of at most one partial tile for each expert.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from adaroll_jax.model.architecture import Routing
from adaroll_jax.model.modules import Maker
from adaroll_jax.model.products import matmul, times
from adaroll_jax.model.sharding import sharding

SMALLEST_TILE, LARGEST_TILE = 8, 512
Arrays = tuple[jax.Array, ...]


class Kernels(nnx.Module):
    """One linear map of every expert: [experts, in, out]."""

    def __init__(self, experts: int, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        drawn = jax.random.normal(rngs.params(), (experts, inputs, outputs))
        self.kernels = nnx.Param(drawn / inputs**0.5)


class Experts(nnx.Module):
    """A router, and a gated MLP for each expert. Neither takes an adapter."""

    def add_experts(self, make: Maker, routing: Routing) -> None:
        hidden, inner, count = make.shape.hidden_size, make.shape.mlp_size, routing.experts
        self.routing, self.router = routing, make.linear("router", hidden, count)
        self.expert_gate = Kernels(count, hidden, inner, make.rngs)
        self.expert_up = Kernels(count, hidden, inner, make.rngs)
        self.expert_down = Kernels(count, inner, hidden, make.rngs)

    def mix(
        self, x: jax.Array, mesh: jax.sharding.Mesh, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        """For x [R, T, hidden]. Also gives each token's route: a hash of the experts it chose."""
        routing, router = self.routing, self.router.kernel[...].astype(x.dtype)
        # Logits in bfloat16 would often tie, and the sampler and the update break ties apart.
        logits = matmul(x, router.T if transposed else router, preferred_element_type=jnp.float32)
        shares, chosen = jax.lax.top_k(jax.nn.softmax(logits), routing.chosen)
        if routing.renormalised:
            shares /= shares.sum(axis=-1, keepdims=True)

        # A device applies its own experts to its own rows.
        (rows,) = sharding(mesh, x.shape, ["rows"]).spec
        (experts,) = sharding(mesh, [routing.experts], ["experts"]).spec
        parts = jax.shard_map(
            partial(_apply_own, experts=routing.experts),
            mesh=mesh,
            in_specs=(*[jax.P(rows)] * 3, *[jax.P(experts)] * 2),
            out_specs=jax.P(experts, rows),
            check_vma=False,
        )
        kernels = tuple(
            y.kernels[...] for y in (self.expert_gate, self.expert_up, self.expert_down)
        )
        mixed = parts(x, chosen, shares, jnp.arange(routing.experts), kernels).sum(axis=0)
        scrambled = (chosen + 1) * np.int32(0x61C88647)
        return mixed, jnp.square(scrambled ^ (scrambled >> 15)).sum(axis=-1)


def _apply_own(
    x: jax.Array,
    chosen: jax.Array,
    shares: jax.Array,
    own: jax.Array,
    kernels: Arrays,
    *,
    experts: int,
) -> jax.Array:
    """[1, R, T, hidden]: the part of the mixture that the experts `own` give."""
    expert = (chosen.ravel() - own[0]) % experts  # those of other devices sort last
    order = jnp.argsort(expert)
    counts = (expert == jnp.arange(len(own))[:, None]).sum(axis=1)
    half_load = 2 ** (len(order) // experts // 4).bit_length()
    tile = min(max(half_load, SMALLEST_TILE), LARGEST_TILE)

    def permuted(rows: jax.Array, order: jax.Array) -> jax.Array:
        return rows.at[order].get(unique_indices=True, mode="promise_in_bounds")

    repeated = jnp.repeat(x.reshape(-1, x.shape[-1]), chosen.shape[-1], axis=0)
    rows: Arrays = (repeated, shares.reshape(-1, 1).astype(x.dtype))
    rows = tuple(jnp.pad(permuted(y, order), [(0, tile), (0, 0)]) for y in rows)
    outputs = permuted(_by_expert(tile, rows, kernels, counts), jnp.argsort(order))
    return outputs.reshape(1, *chosen.shape, -1).sum(axis=-2)


def _mlp(rows: Arrays, kernels: Arrays) -> jax.Array:
    x, share = rows
    gate, up, down = (kernel.astype(x.dtype) for kernel in kernels)
    return times(jax.nn.silu(times(x, gate)) * times(x, up) * share, down)


def _over_tiles(
    tile: int, rows: Any, kernels: Arrays, counts: jax.Array, step: Callable[..., Any], carry: Any
) -> Any:
    """Folds `step(carry, expert, start, rows, kernels)`. Rows beyond the expert's own are 0.

    The tiles go in order, so what one writes beyond its expert's rows is overwritten by the next.
    """
    ends, tiles = counts.cumsum(), -(-counts // tile)
    tile_ends = tiles.cumsum()

    def one(number: jax.Array, carry: Any) -> Any:
        expert = (tile_ends <= number).sum()
        start = (ends - counts + (number - tile_ends + tiles) * tile)[expert]
        is_own = start + jnp.arange(tile)[:, None] < ends[expert]
        own = jax.tree.map(
            lambda y: jnp.where(is_own, jax.lax.dynamic_slice_in_dim(y, start, tile), 0), rows
        )
        return step(carry, expert, start, own, tuple(kernel[expert] for kernel in kernels))

    return jax.lax.fori_loop(0, tile_ends[-1], one, carry)


_write = partial(jax.lax.dynamic_update_slice_in_dim, axis=0)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_expert(tile: int, rows: Arrays, kernels: Arrays, counts: jax.Array) -> jax.Array:
    """A loop of unknown length has no automatic gradient, so the backward pass is one too."""

    def step(outputs: jax.Array, _: jax.Array, start: jax.Array, *own: Arrays) -> jax.Array:
        return _write(outputs, _mlp(*own), start)

    return _over_tiles(tile, rows, kernels, counts, step, jnp.zeros_like(rows[0]))


def _backward(tile: int, saved: Any, cotangent: jax.Array) -> tuple[Arrays | None, ...]:
    rows, kernels, counts = saved

    def step(totals: Any, expert: jax.Array, start: jax.Array, own: Any, kernels: Arrays) -> Any:
        of_rows, of_kernels = jax.vjp(_mlp, own[0], kernels)[1](own[1])
        return (
            jax.tree.map(lambda x, y: _write(x, y, start), totals[0], of_rows),
            jax.tree.map(
                lambda x, y: _write(x, (x[expert] + y)[None], expert), totals[1], of_kernels
            ),
        )

    zeros = jax.tree.map(jnp.zeros_like, (rows, kernels))
    return *_over_tiles(tile, (rows, cotangent), kernels, counts, step, zeros), None


_by_expert.defvjp(lambda tile, *xs: (_by_expert(tile, *xs), xs), _backward)
