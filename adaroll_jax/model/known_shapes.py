"""The shapes of the built-in model, and of the presets' models."""

import dataclasses

from adaroll_jax.model.architecture import Architecture, DeltaShape
from adaroll_jax.model.families import read_architecture
from adaroll_jax.model.rope import Llama3Stretch, Rope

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
TINY_ARCHITECTURE = read_architecture(TINY_CONFIG)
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
LLAMA_3_1_8B = Architecture(
    vocab_size=128_256,
    hidden_size=4096,
    mlp_size=14_336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_size=128,
    max_positions=131_072,
    norm_epsilon=1e-5,
    rope=Rope(500_000.0, Llama3Stretch(8.0, 1.0, 4.0, 8192.0)),
    tied_embeddings=False,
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
QWEN_3_1_7B = dataclasses.replace(QWEN_3_0_6B, hidden_size=2048, mlp_size=6144)
QWEN_3_4B = dataclasses.replace(QWEN_3_0_6B, hidden_size=2560, mlp_size=9728, layers=36, heads=32)
QWEN_3_5_2B = Architecture(
    vocab_size=248_320,
    hidden_size=2048,
    mlp_size=6144,
    layers=24,
    heads=8,
    kv_heads=2,
    head_size=256,
    max_positions=262_144,
    rope=Rope(1e7),
    rotated_share=0.25,
    qk_norm=True,
    gated_attention=True,
    centred_norms=True,
    delta=DeltaShape(tuple(n for n in range(24) if (n + 1) % 4), 16, 16, 128, 128, 4),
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
    "meta-llama/Llama-3.1-8B-Instruct": LLAMA_3_1_8B,
    "meta-llama/Llama-3.2-3B-Instruct": LLAMA_3_2_3B,
    "meta-llama/Llama-3.2-3B": LLAMA_3_2_3B,
    "Qwen/Qwen2.5-1.5B-Instruct": QWEN_2_5_1_5B,
    "Qwen/Qwen3-0.6B": QWEN_3_0_6B,
    "Qwen/Qwen3-1.7B": QWEN_3_1_7B,
    "Qwen/Qwen3-4B": QWEN_3_4B,
    "Qwen/Qwen3.5-2B": QWEN_3_5_2B,
    "HuggingFaceTB/SmolLM2-135M-Instruct": SMOLLM2_135M,
}
