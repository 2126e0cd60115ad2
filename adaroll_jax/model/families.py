"""The model families, and reading an architecture from a Hugging Face config."""

from collections.abc import Callable
from typing import Any, NamedTuple

from adaroll_jax.base.errors import InputError
from adaroll_jax.model.architecture import Architecture, DeltaShape, Routing, SlidingWindow
from adaroll_jax.model.rope import Rope, Yarn, rope_settings

Json = dict[str, Any]

# What the transformer computes. A config that asks for anything else is refused, not approximated.
_REQUIRED = {
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
}
_PLAIN = {"hidden_act": "silu", "partial_rotary_factor": 1}


class Family(NamedTuple):
    """How the models of one model_type differ from Llama."""

    defaults: Json  # what transformers takes for a missing key
    differences: Callable[[Json], Json]  # the config → fields of `Architecture`
    required: Json = _PLAIN


def reads_images(config: Json) -> bool:
    return config.get("model_type") == "qwen3_5"


def text_config(config: Json) -> Json:
    """The language model's part of config.json. Qwen3.5's also describes a model of images."""
    if not reads_images(config):
        return config
    outer = {
        key: config[key] for key in ("tie_word_embeddings", "quantization_config") & config.keys()
    }
    kind = {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]}
    return outer | config.get("text_config", {}) | kind


def read_architecture(config: Json) -> Architecture:
    name = str(config.get("model_type"))
    if name == "gemma3":
        raise InputError("it also reads images; of Gemma 3, only 'gemma3_text' models load")
    if name not in FAMILIES:
        raise InputError(f"its model_type is {name!r}; only {', '.join(FAMILIES)} load")
    family = FAMILIES[name]
    config = family.defaults | config
    if config.get("quantization_config"):
        raise InputError("its weights are quantised; use the unquantised model")
    by_kind = [x for x in (config.get("rope_parameters") or {}).values() if isinstance(x, dict)]
    for settings in (config, rope_settings(config), *by_kind):
        for key, required in (family.required | _REQUIRED).items():
            if (given := settings.get(key)) not in (None, required):
                raise InputError(f"its {key} is {given!r}; only {required!r} loads")
    try:
        fields = family.differences(config)
        heads, positions = config["num_attention_heads"], config["max_position_embeddings"]
        rope = fields.get("rope") or Rope.from_hugging_face(config)
        if isinstance(rope.stretch, Yarn):  # Qwen's configs keep the length before the stretch
            positions = max(positions, int(rope.stretch.factor * rope.stretch.original_positions))
        usual = {
            "vocab_size": config["vocab_size"],
            "hidden_size": config["hidden_size"],
            "mlp_size": config["intermediate_size"],
            "layers": config["num_hidden_layers"],
            "heads": heads,
            "kv_heads": config.get("num_key_value_heads") or heads,
            "head_size": config.get("head_dim") or config["hidden_size"] // heads,
            "max_positions": positions,
            "tied_embeddings": config.get("tie_word_embeddings", False),
            "norm_epsilon": config.get("rms_norm_eps", 1e-6),
            "rope": rope,
        }
        return Architecture(**usual | fields)
    except KeyError as missing:
        raise InputError(f"its config.json lacks {missing}") from None


def _layers_of(kind: str, config: Json, period: int) -> tuple[int, ...]:
    """Without `layer_types`, they are all but the last layer of each period."""
    if not (kinds := config.get("layer_types")):
        return tuple(n for n in range(config["num_hidden_layers"]) if (n + 1) % period)
    if others := set(kinds) - {kind, "full_attention"}:
        raise InputError(f"its layer_types hold {min(others)!r}, which does not load")
    return tuple(number for number, own in enumerate(kinds) if own == kind)


def _gemma(config: Json) -> Json:
    def rope_of(kind: str, config: Json) -> Rope:  # newer configs give one for each kind of layer
        own = (config.get("rope_parameters") or {}).get(kind)
        return Rope.from_hugging_face(config | {"rope_parameters": own})

    local = _layers_of("sliding_attention", config, config["sliding_window_pattern"])
    unscaled = config | {"rope_theta": config["rope_local_base_freq"], "rope_scaling": None}
    window = SlidingWindow(config["sliding_window"], local, rope_of("sliding_attention", unscaled))
    return dict.fromkeys(["qk_norm", "centred_norms", "gemma_layers"], True) | {
        "rope": rope_of("full_attention", config),
        "query_scale": (config["head_dim"] / config["query_pre_attn_scalar"]) ** 0.5,
        "window": window if local else None,
    }


def _smollm3(config: Json) -> Json:
    layers, period = range(config["num_hidden_layers"]), config["no_rope_layer_interval"]
    has_rope = config.get("no_rope_layers") or [(n + 1) % period for n in layers]
    return {"unrotated_layers": tuple(n for n in layers if not has_rope[n])}


def _qwen3_moe(config: Json) -> Json:
    experts = config.get("num_local_experts") or config["num_experts"]
    routing = Routing(experts, config["num_experts_per_tok"], config.get("norm_topk_prob", False))
    return {"qk_norm": True, "mlp_size": config["moe_intermediate_size"], "routing": routing}


def _qwen3_5(config: Json) -> Json:
    layers = _layers_of("linear_attention", config, config["full_attention_interval"])
    if len(layers) == config["num_hidden_layers"]:
        raise InputError("its layer_types hold no 'full_attention'")
    sizes = [
        "num_key_heads",
        "num_value_heads",
        "key_head_dim",
        "value_head_dim",
        "conv_kernel_dim",
    ]
    delta = DeltaShape(layers, *(config[f"linear_{name}"] for name in sizes))
    # Its RoPE has three axes of position, which are all the same for text.
    return dict.fromkeys(["qk_norm", "centred_norms", "gated_attention"], True) | {
        "rotated_share": (config | rope_settings(config))["partial_rotary_factor"],
        "delta": delta if layers else None,
    }


_LONG = {"max_position_embeddings": 32768}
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
_QWEN3_5_DEFAULTS = _LONG | {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
}
_SMOLLM3_DEFAULTS = _LONG | {
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
}
_ALL_SPARSE = {"mlp_only_layers": [], "decoder_sparse_step": 1}
FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, lambda _: {}),
    "qwen2": Family(_LONG, lambda _: {"qkv_bias": True}),
    "qwen3": Family(_LONG | {"head_dim": 128}, lambda _: {"qk_norm": True}),
    "qwen3_moe": Family(_LONG | {"num_key_value_heads": 4}, _qwen3_moe, _PLAIN | _ALL_SPARSE),
    "qwen3_5_text": Family(
        _QWEN3_5_DEFAULTS, _qwen3_5, {"hidden_act": "silu", "attn_output_gate": True}
    ),
    "gemma3_text": Family(
        _GEMMA_DEFAULTS,
        _gemma,
        {"hidden_activation": "gelu_pytorch_tanh", "partial_rotary_factor": 1},
    ),
    "smollm3": Family(_SMOLLM3_DEFAULTS, _smollm3),
}
