"""A small random model of each family whose layers differ from Llama's."""

import json
import shutil

from tests.models import write_model

DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
FAMILIES = {
    "qwen3_5_text": DELTA | {"num_hidden_layers": 6, "full_attention_interval": 3},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "norm_topk_prob": True,
    },
    "smollm3": {"num_hidden_layers": 3, "no_rope_layer_interval": 2, "pad_token_id": 23},
    "gemma3_text": {
        "num_hidden_layers": 3,
        "head_dim": 16,
        "query_pre_attn_scalar": 9,
        "sliding_window": 3,
        "pad_token_id": 23,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 3000.0},
        },
    },
}


def write_family(folder, family, **changes):
    return write_model(folder, family, **FAMILIES[family] | changes)


def edited(source, folder, changes, without=()):
    config = json.loads((source / "config.json").read_text()) | changes
    config = {key: x for key, x in config.items() if key not in without}
    (shutil.copytree(source, folder) / "config.json").write_text(json.dumps(config))
    return folder
