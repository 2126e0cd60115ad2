"""A small random model of each family whose layers differ from Llama's, and a step of it."""

import json
import shutil
from unittest import mock

import jax
import numpy as np

from adaroll_jax import Objective
from adaroll_jax.grpo.gradient import Gradient
from adaroll_jax.grpo.scorer import Scorer
from adaroll_jax.model import delta_rule
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.paged.scheduler import Scheduler
from tests.models import WORDS, make_programs, sample, write_model

TOKENS = np.random.default_rng(0).integers(4, 21, size=(2, 2 * delta_rule.CHUNK + 11))
# They share a start. One is longer than a chunk after that, and one has no token of its own.
PROMPTS = [[*TOKENS[0, :9].tolist(), *TOKENS[1, n : 2 * n].tolist()] for n in (1, 3, 68)]
# Some rows are packed, with a chunk's edge inside a rollout, and the longest replies are not.
LENGTHS = [75, 270, 1, 2, 30, 3]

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
PLAIN_FAMILIES = {"llama": {}, "qwen2": {}, "qwen3": {"head_dim": 16}}


def rounding(model):
    """In a gradient. The recurrent model's has large entries, and a recurrence adds up errors."""
    return 3e-4 if model.network.shape.delta else 2e-5


def write_family(folder, family, **changes):
    return write_model(folder, family, **(FAMILIES | PLAIN_FAMILIES)[family] | changes)


class Stepped:
    """Groups of 6, 1 and 4 rollouts from a pool that runs out of pages, and their gradient."""

    def __init__(self, model, params):
        distribution, shape = TokenDistribution(len(WORDS)), model.network.shape
        programs = make_programs(model, distribution, (23,), max_new_tokens=270, decode_steps=32)
        limits = np.array([np.roll(LENGTHS, -group) for group in range(3)])
        with mock.patch.object(
            Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt
        ) as preempt:
            self.rollouts = sample(programs, params, PROMPTS, [6, 1, 4], limits=limits, pages=15)
        self.preemptions = preempt.call_count
        self.batch = self.rollouts.minibatch(np.linspace(-1, 2, 11))
        kl = 0.1 if shape.unrotated_layers else 0  # so that one family runs a reference too
        if kl:
            scored = Scorer(model.network, distribution, 2)(params, self.batch)
            self.batch = self.batch.having(reference_logprobs=scored)
        self.step = Gradient(model.network, distribution, Objective(kl=kl), 2)
        self.metrics, self.gradient, *_ = self.step(params, None, self.batch)

    def arrays(self):
        rollouts = self.rollouts
        return jax.tree.leaves((rollouts.tokens, rollouts.logprobs, self.metrics, self.gradient))


def edited(source, folder, changes, without=()):
    config = json.loads((source / "config.json").read_text()) | changes
    config = {key: x for key, x in config.items() if key not in without}
    (shutil.copytree(source, folder) / "config.json").write_text(json.dumps(config))
    return folder
