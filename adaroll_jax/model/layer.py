"""One block of the transformer: attention or a recurrence, and then an MLP or experts.

The recurrence and the experts are base classes, since a checkpoint names each module
directly under "layers".
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adaroll_jax.model.attention import KeyValues
from adaroll_jax.model.delta_net import DeltaNet, Recurring, States
from adaroll_jax.model.experts import Experts
from adaroll_jax.model.modules import Maker, together
from adaroll_jax.model.rope import Rotation


class Attending(NamedTuple):
    """How an attention layer meets the earlier tokens."""

    rotate: Rotation
    # (queries, the new keys and values) → what was attended to, and the keys and values to keep
    attention: Callable[[jax.Array, KeyValues], tuple[jax.Array, KeyValues]]


class Layer(DeltaNet, Experts):
    """It has the modules of every kind of layer in its model, and reads only those of one."""

    def __init__(self, make: Maker) -> None:
        self.shape = shape = make.shape
        self.attention_norm = make.norm(shape.hidden_size)
        hidden, inner, bias = shape.hidden_size, shape.heads * shape.head_size, shape.qkv_bias
        self.query = make.linear("query", hidden, inner * (1 + shape.gated_attention), bias)
        self.key = make.linear("key", hidden, shape.kv_heads * shape.head_size, bias)
        self.value = make.linear("value", hidden, shape.kv_heads * shape.head_size, bias)
        if shape.qk_norm:
            self.query_norm, self.key_norm = make.norm(shape.head_size), make.norm(shape.head_size)
        self.output = make.linear("output", inner, hidden)
        if shape.delta:
            self.add_delta_net(make, shape.delta)
        self.mlp_norm = make.norm(shape.hidden_size)
        if shape.routing:
            self.add_experts(make, shape.routing)
        else:
            self.gate = make.linear("gate", hidden, shape.mlp_size)
            self.up = make.linear("up", hidden, shape.mlp_size)
            self.down = make.linear("down", shape.mlp_size, hidden)
        if shape.gemma_layers:
            self.attended_norm = make.norm(shape.hidden_size)
            self.mlp_output_norm = make.norm(shape.hidden_size)

    def __call__(
        self,
        x: jax.Array,
        past: Attending | Recurring,
        mesh: jax.sharding.Mesh,
        transposed: bool = False,
    ) -> tuple[jax.Array, KeyValues | States, jax.Array | None]:
        """The next x [R, T, hidden], what later tokens need, and each token's route [R, T]."""
        normed, is_gemma, route = self.attention_norm(x), self.shape.gemma_layers, None
        update, kept = (
            self.attend(normed, past, transposed)
            if isinstance(past, Attending)
            else self.recur(normed, past, transposed)
        )
        x = x + (self.attended_norm(update) if is_gemma else update)
        if self.shape.routing:
            update, route = self.mix(self.mlp_norm(x), mesh, transposed)
        else:
            update = self.mlp(self.mlp_norm(x), transposed)
        return x + (self.mlp_output_norm(update) if is_gemma else update), kept, route

    def attend(
        self, x: jax.Array, past: Attending, transposed: bool
    ) -> tuple[jax.Array, KeyValues]:
        """Grouped-query attention."""
        shape, tokens = self.shape, x.shape[:2]
        queries, keys, values = (
            y.reshape(*tokens, -1, shape.head_size).swapaxes(1, 2)
            for y in together((self.query, self.key, self.value), x, transposed)
        )
        if shape.gated_attention:
            queries, gates = queries[:, 0::2], queries[:, 1::2]
        if shape.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries = past.rotate(queries) * shape.query_scale
        attended, kept = past.attention(queries, KeyValues(past.rotate(keys), values))
        if shape.gated_attention:
            attended *= jax.nn.sigmoid(gates)
        return self.output(attended.swapaxes(1, 2).reshape(*tokens, -1), transposed), kept

    def mlp(self, x: jax.Array, transposed: bool) -> jax.Array:
        """SwiGLU, or Gemma's GeGLU."""
        activation = jax.nn.gelu if self.shape.gemma_layers else jax.nn.silu
        gate, up = together((self.gate, self.up), x, transposed)
        return self.down(activation(gate) * up, transposed)


def probed(routes: jax.Array | None, own: jax.Array | None, is_turn: jax.Array) -> jax.Array | None:
    """A token keeps the route of one layer: its position modulo the number of layers."""
    return jax.tree.map(lambda x, y: jnp.where(is_turn, y, x), routes, own)
