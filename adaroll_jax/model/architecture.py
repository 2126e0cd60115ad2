"""A transformer's shapes, and reading them from a Hugging Face config."""

from dataclasses import dataclass
from typing import Any, Self

from adaroll_jax.base.errors import InputError
from adaroll_jax.model.rope import Llama3Stretch, Rope, Yarn

# What the transformer computes. A config that asks for anything else is refused, not approximated.
_REQUIRED = {
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
}
_GEMMA_DEFAULTS = {
    "max_position_embeddings": 131072,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
# By model_type: how each differs from Llama, and what transformers takes for a missing key.
_FAMILIES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "llama": ({}, {"max_position_embeddings": 2048}),
    "qwen2": ({"qkv_bias": True}, {"max_position_embeddings": 32768}),
    "qwen3": ({"qk_norm": True}, {"max_position_embeddings": 32768, "head_dim": 128}),
    "gemma3_text": ({"qk_norm": True, "gemma_layers": True}, _GEMMA_DEFAULTS),
}


@dataclass(frozen=True)
class SlidingWindow:
    """The layers that attend only to recent tokens. They have a RoPE of their own."""

    size: int  # tokens, with the query's own
    layers: tuple[int, ...]
    rope: Rope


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
    qkv_bias: bool = False
    qk_norm: bool = False  # an RMS norm on each head's query and key, before RoPE
    # Norms that scale by 1 + weight and also follow attention and the MLP, GELU in the MLP, and
    # embeddings that are scaled by √hidden_size.
    gemma_layers: bool = False
    query_scale: float = 1.0  # beside the usual 1 / √head_size
    window: SlidingWindow | None = None

    def window_of(self, layer: int) -> int | None:
        return self.window.size if self.window and layer in self.window.layers else None

    @property
    def weights_multiplied(self) -> tuple[int, int]:
        """How many weights a token is multiplied by: in the layers, and in the logits."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        layers = self.layers * self.hidden_size * (attention + 3 * self.mlp_size)
        return layers, self.vocab_size * self.hidden_size

    @classmethod
    def from_hugging_face(cls, config: dict[str, Any]) -> Self:
        """From the contents of config.json."""
        family = str(config.get("model_type"))
        if family == "gemma3":
            raise InputError("it also reads images; of Gemma 3, only 'gemma3_text' models load")
        if family not in _FAMILIES:
            raise InputError(f"its model_type is {family!r}; only {', '.join(_FAMILIES)} load")
        differences, defaults = _FAMILIES[family]
        config = defaults | config
        if config.get("quantization_config"):
            raise InputError("its weights are quantised; use the unquantised model")
        is_gemma = family == "gemma3_text"
        gate = {"hidden_activation": "gelu_pytorch_tanh"} if is_gemma else {"hidden_act": "silu"}
        for key, required in (gate | _REQUIRED).items():
            if config.get(key) not in (None, required):
                raise InputError(f"its {key} is {config[key]!r}; only {required!r} loads")
        try:
            if is_gemma:
                differences = differences | _gemma_attention(config)
                config = _with_rope_of("full_attention", config)
            heads, rope = config["num_attention_heads"], Rope.from_hugging_face(config)
            positions = config["max_position_embeddings"]
            if isinstance(rope.stretch, Yarn):  # Qwen's configs keep the length before the stretch
                positions = max(
                    positions, int(rope.stretch.factor * rope.stretch.original_positions)
                )
            return cls(
                vocab_size=config["vocab_size"],
                hidden_size=config["hidden_size"],
                mlp_size=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=config.get("head_dim") or config["hidden_size"] // heads,
                max_positions=positions,
                tied_embeddings=config.get("tie_word_embeddings", False),
                norm_epsilon=config.get("rms_norm_eps", 1e-6),
                rope=rope,
                **differences,
            )
        except KeyError as missing:
            raise InputError(f"its config.json lacks {missing}") from None


def _gemma_attention(config: dict[str, Any]) -> dict[str, Any]:
    count, period = config["num_hidden_layers"], config["sliding_window_pattern"]
    local = [number for number in range(count) if (number + 1) % period]
    if kinds := config.get("layer_types"):
        local = [number for number, kind in enumerate(kinds) if kind == "sliding_attention"]
    unscaled = config | {"rope_theta": config["rope_local_base_freq"], "rope_scaling": None}
    rope = Rope.from_hugging_face(_with_rope_of("sliding_attention", unscaled))
    return {
        "query_scale": (config["head_dim"] / config["query_pre_attn_scalar"]) ** 0.5,
        "window": SlidingWindow(config["sliding_window"], tuple(local), rope) if local else None,
    }


def _with_rope_of(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    """Newer configs give `rope_parameters` for each kind of layer."""
    return config | {"rope_parameters": (config.get("rope_parameters") or {}).get(kind)}


TINY_CONFIG = {  # its config.json, when it is exported
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 257,  # the bytes and a stop token
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
    "rope_theta": 100.0,  # its sequences are a dozen tokens long
}
TINY_ARCHITECTURE = Architecture.from_hugging_face(TINY_CONFIG)
LLAMA_3_2_3B = Architecture(
    vocab_size=128_256,
    hidden_size=3072,
    mlp_size=8192,
    layers=28,
    heads=24,
    kv_heads=8,
    head_size=128,
    max_positions=131_072,
    norm_epsilon=1e-5,
    rope=Rope(500_000.0, Llama3Stretch(32.0, 1.0, 4.0, 8192.0)),
)
QWEN_2_5_1_5B = Architecture(
    vocab_size=151_936,
    hidden_size=1536,
    mlp_size=8960,
    layers=28,
    heads=12,
    kv_heads=2,
    head_size=128,
    max_positions=32_768,
    rope=Rope(1e6),
    qkv_bias=True,
)
QWEN_3_0_6B = Architecture(
    vocab_size=151_936,
    hidden_size=1024,
    mlp_size=3072,
    layers=28,
    heads=16,
    kv_heads=8,
    head_size=128,
    max_positions=40_960,
    rope=Rope(1e6),
    qk_norm=True,
)
SMOLLM2_135M = Architecture(
    vocab_size=49_152,
    hidden_size=576,
    mlp_size=1536,
    layers=30,
    heads=9,
    kv_heads=3,
    head_size=64,
    max_positions=8192,
    norm_epsilon=1e-5,
    rope=Rope(100_000.0),
)
# The presets' models, so that they can be planned for and benchmarked with no download.
KNOWN_SHAPES = {
    "meta-llama/Llama-3.2-3B-Instruct": LLAMA_3_2_3B,
    "meta-llama/Llama-3.2-3B": LLAMA_3_2_3B,
    "Qwen/Qwen2.5-1.5B-Instruct": QWEN_2_5_1_5B,
    "Qwen/Qwen3-0.6B": QWEN_3_0_6B,
    "HuggingFaceTB/SmolLM2-135M-Instruct": SMOLLM2_135M,
}
