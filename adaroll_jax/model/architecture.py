"""A transformer's sizes, and the parts that its layers are made of."""

from dataclasses import dataclass

from adaroll_jax.model.rope import Rope

ATTENTION_MODULES = ("query", "key", "value", "query_norm", "key_norm", "output")


@dataclass(frozen=True)
class SlidingWindow:
    """The layers that attend only to recent tokens. They have a RoPE of their own."""

    size: int  # tokens, with the query's own
    layers: tuple[int, ...]
    rope: Rope


@dataclass(frozen=True)
class DeltaShape:
    """The recurrent layers, which have a Gated DeltaNet in place of attention."""

    layers: tuple[int, ...]
    key_heads: int
    heads: int  # of values, each with a state
    key_size: int
    value_size: int
    taps: int  # the tokens that the convolution reads

    @property
    def channels(self) -> int:
        """The queries, the keys and the values, side by side."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size


@dataclass(frozen=True)
class Routing:
    """Every MLP is a mixture of experts, each of `Architecture.mlp_size`."""

    experts: int
    chosen: int  # for each token
    renormalised: bool  # whether the chosen experts' shares sum to 1


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A transformer's sizes, and the options in which the supported model families differ."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    tied_embeddings: bool = True
    norm_epsilon: float = 1e-6
    rope: Rope = Rope()  # noqa: RUF009 (frozen)
    rotated_share: float = 1.0  # of a head's dimensions
    unrotated_layers: tuple[int, ...] = ()
    qkv_bias: bool = False
    qk_norm: bool = False  # an RMS norm on each head's query and key, before RoPE
    gated_attention: bool = False  # beside each query is a sigmoid gate on what it attends to
    centred_norms: bool = False  # they scale by 1 + weight
    # Norms after attention and the MLP, GELU in the MLP, and embeddings scaled by √hidden_size.
    gemma_layers: bool = False
    query_scale: float = 1.0  # beside the usual 1 / √head_size
    window: SlidingWindow | None = None
    delta: DeltaShape | None = None
    routing: Routing | None = None

    def window_of(self, layer: int) -> int | None:
        return self.window.size if self.window and layer in self.window.layers else None

    def rope_of(self, layer: int) -> Rope | None:
        if layer in self.unrotated_layers:
            return None
        return self.window.rope if self.window and layer in self.window.layers else self.rope

    def is_recurrent(self, layer: int) -> bool:
        return self.delta is not None and layer in self.delta.layers

    def layers_of_kind(self, recurrent: bool) -> list[int]:
        return [n for n in range(self.layers) if self.is_recurrent(n) == recurrent]

    def layers_with(self, module: str) -> list[int]:
        """A module's weights are stacked over these layers."""
        if module in ATTENTION_MODULES or module.startswith("delta_"):
            return self.layers_of_kind(module.startswith("delta_"))
        return list(range(self.layers))

    @property
    def weights_multiplied(self) -> tuple[int, int]:
        """How many weights the products hold: in the layers, and in the logits."""
        heads = (2 + self.gated_attention) * self.heads + 2 * self.kv_heads
        columns = len(self.layers_of_kind(False)) * heads * self.head_size
        if delta := self.delta:
            columns += len(delta.layers) * (
                delta.channels + 2 * delta.heads * (delta.value_size + 1)
            )
        columns += self.layers * 3 * self.mlp_size * (self.routing.experts if self.routing else 1)
        return columns * self.hidden_size, self.vocab_size * self.hidden_size

    @property
    def activations(self) -> int:
        """About how many numbers a layer computes for a token, without attention's scores."""
        mlp = 3 * self.mlp_size
        if self.routing:
            mlp = 2 * self.routing.chosen * self.hidden_size
        return 4 * self.hidden_size + mlp + (6 * self.delta.channels if self.delta else 0)
