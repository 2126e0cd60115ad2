"""A transformer's shapes, and reading them from a Hugging Face config."""

from dataclasses import dataclass
from typing import Any, Self

from adaroll_jax.checks import InputError
from adaroll_jax.model.rope import Rope

# What the transformer computes. A config that asks for anything else is refused, not approximated.
_REQUIRED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


@dataclass(frozen=True, kw_only=True)
class Architecture:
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

    @classmethod
    def from_hugging_face(cls, config: dict[str, Any]) -> Self:
        """From the contents of config.json."""
        if config.get("model_type") != "llama":
            raise InputError(f"its model_type is {config.get('model_type')!r}; only 'llama' loads")
        if config.get("quantization_config"):
            raise InputError("its weights are quantised; use the unquantised model")
        for key, required in _REQUIRED.items():
            if config.get(key, required) != required:
                raise InputError(f"its {key} is {config[key]!r}; only {required!r} loads")
        try:
            heads = config["num_attention_heads"]
            return cls(
                vocab_size=config["vocab_size"],
                hidden_size=config["hidden_size"],
                mlp_size=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=config.get("head_dim") or config["hidden_size"] // heads,
                max_positions=config.get("max_position_embeddings", 2048),
                tied_embeddings=config.get("tie_word_embeddings", False),
                norm_epsilon=config.get("rms_norm_eps", 1e-6),
                rope=Rope.from_hugging_face(config),
            )
        except KeyError as missing:
            raise InputError(f"its config.json lacks {missing}") from None


TINY_ARCHITECTURE = Architecture(
    vocab_size=257,  # the bytes and a stop token
    hidden_size=64,
    mlp_size=128,
    layers=2,
    heads=4,
    kv_heads=4,
    head_size=16,
    max_positions=2048,
    rope=Rope(theta=100.0),  # its sequences are a dozen tokens long
)
