"""Gated DeltaNet, the recurrent part that Qwen3.5 has in place of attention in most layers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from adaroll_jax.model import delta_rule
from adaroll_jax.model.architecture import DeltaShape
from adaroll_jax.model.modules import Maker, together


class States(NamedTuple):
    """All that a recurrent layer keeps of a sequence."""

    matrices: jax.Array  # [L, R, H, K, V], in float32; inside a layer, without L
    recent: jax.Array  # [L, R, 1, taps − 1, channels], the convolution's last inputs


class Recurring(NamedTuple):
    """How a recurrent layer meets the earlier tokens."""

    before: States  # a row for each new row
    lengths: jax.Array | None = None  # [R], the tokens that the kept state is to have read
    offsets: jax.Array | None = None  # [R, T], if a row holds several sequences


class Convolution(nnx.Module):
    """Causal, and over each channel apart."""

    def __init__(self, delta: DeltaShape, rngs: nnx.Rngs) -> None:
        drawn = jax.random.normal(rngs.params(), (delta.channels, 1, delta.taps))
        self.weight = nnx.Param(drawn / delta.taps**0.5)

    def __call__(self, x: jax.Array, recent: jax.Array, offsets: jax.Array) -> jax.Array:
        """x [R, T, channels]. A sequence's first tokens read `recent`, and not their neighbours."""
        total = jnp.zeros(x.shape)
        for back, weight in enumerate(self.weight[:, 0, ::-1].T):
            earlier = jnp.roll(x, back, axis=1)
            for offset in range(back):
                earlier = jnp.where(
                    offsets[..., None] == offset, recent[:, :, offset - back], earlier
                )
            total += weight * earlier
        return total


class Forgetting(nnx.Module):
    """How fast each head's state decays. The weights have their stored names."""

    def __init__(self, heads: int) -> None:
        self.A_log, self.dt_bias = nnx.Param(jnp.zeros(heads)), nnx.Param(jnp.zeros(heads))

    def __call__(self, x: jax.Array) -> jax.Array:
        return -jnp.exp(self.A_log[...]) * jax.nn.softplus(x + self.dt_bias[...])


class DeltaNet(nnx.Module):
    """A short convolution gives the queries, keys and values of the gated delta rule."""

    def add_delta_net(self, make: Maker, delta: DeltaShape) -> None:
        hidden, inner = make.shape.hidden_size, delta.heads * delta.value_size
        self.delta = delta
        self.delta_input = make.linear("delta_input", hidden, delta.channels)
        self.delta_gate = make.linear("delta_gate", hidden, inner)
        self.delta_rate = make.linear("delta_rate", hidden, delta.heads)
        self.delta_decay = make.linear("delta_decay", hidden, delta.heads)
        self.delta_convolution = Convolution(delta, make.rngs)
        self.delta_forgetting = Forgetting(delta.heads)
        self.delta_norm = make.plain_norm(delta.value_size)
        self.delta_output = make.linear("delta_output", inner, hidden)

    def recur(self, x: jax.Array, past: Recurring, transposed: bool) -> tuple[jax.Array, States]:
        delta, (rows, length, _), position = self.delta, x.shape, jnp.arange(x.shape[1])[None]
        (matrices, recent), lengths, offsets = past
        lengths = jnp.full(rows, length) if lengths is None else lengths
        maps = (self.delta_input, self.delta_gate, self.delta_rate, self.delta_decay)
        channels, gate, rate, decay = together(maps, x, transposed)

        def by_head(y: jax.Array, heads: int = delta.heads) -> jax.Array:
            return y.reshape(rows, length, heads, -1).swapaxes(1, 2)

        def unit(y: jax.Array, scale: float = 1) -> jax.Array:
            y = by_head(y, delta.key_heads)
            y *= scale * jax.lax.rsqrt(jnp.square(y).sum(axis=-1, keepdims=True) + 1e-6)
            return jnp.repeat(y.astype(x.dtype), delta.heads // delta.key_heads, axis=1)

        mixed = self.delta_convolution(channels, recent, position if offsets is None else offsets)
        size, is_real = delta.key_heads * delta.key_size, (position < lengths[:, None])[..., None]
        queries, keys, values = jnp.split(jax.nn.silu(mixed), [size, 2 * size], axis=-1)
        inputs = delta_rule.Inputs(
            unit(queries, delta.key_size**-0.5),
            unit(keys),
            by_head(values).astype(x.dtype),
            by_head(is_real * self.delta_forgetting(decay)),
            by_head(is_real * jax.nn.sigmoid(rate.astype(jnp.float32))),
        )
        if length == 1:
            read, matrices = delta_rule.one_token(inputs, matrices)
        else:
            restarts = None if offsets is None else offsets == 0
            read, matrices = delta_rule.in_chunks(inputs, matrices, restarts)
        read = self.delta_norm(read.swapaxes(1, 2)).reshape(gate.shape) * jax.nn.silu(gate)

        last = lengths[:, None, None, None] + jnp.arange(delta.taps - 1)[:, None]
        recent = jnp.take_along_axis(jnp.concatenate([recent, channels[:, None]], 2), last, axis=2)
        return self.delta_output(read, transposed), States(matrices, recent)
