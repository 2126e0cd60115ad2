"""Times the gradient of small random models of Qwen3.5 and of Qwen3-MoE, taking turns.

python -m experiments.speed.families
"""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import transformers

from adaroll_jax import Mesh, Model, Objective
from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.devices.made_up import experience_of
from adaroll_jax.grpo.experience import Minibatch, Shapes
from adaroll_jax.grpo.gradient import Gradient
from adaroll_jax.model.delta_net import Recurring
from adaroll_jax.model.families import read_architecture
from adaroll_jax.model.folder import ModelFolder
from adaroll_jax.model.kv_cache import KVCache
from adaroll_jax.model.lora import layer_of
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.model.weights import StoredWeights
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import PromptShape
from experiments.tables import print_table, spread

VOCABULARY, PROMPT, ROLLOUTS = 512, 32, 4
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 512, "intermediate_size": 1536}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256}
QWEN = {"num_hidden_layers": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
MIXTURE = {"num_hidden_layers": 2, "moe_intermediate_size": 512, "num_experts_per_tok": 2}


def random_model(family: str, **sizes: Any) -> Any:
    config = transformers.AutoConfig.for_model(family, **SIZES | sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def replies(length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(VOCABULARY, size=(ROLLOUTS, length))


def ours(model: Any, length: int) -> Callable[[], Any]:
    with tempfile.TemporaryDirectory() as path:
        model.save_pretrained(path)
        folder = ModelFolder.find(path)
        network = Network(read_architecture(folder.config()), Model(remat=False), make_mesh(Mesh()))
        params = StoredWeights(folder.weight_files(), network).load()
    sequences = [TokenSequence(range(PROMPT)).with_reply(x) for x in replies(length)]
    shapes = Shapes(PromptShape(PROMPT), 1, ROLLOUTS, length)
    batch = Minibatch.pad(
        experience_of(sequences, np.ones(ROLLOUTS), shapes).minibatches[0], shapes
    )
    gradient = Gradient(network, TokenDistribution(VOCABULARY), Objective(), max(1024 // length, 1))
    return lambda: jax.block_until_ready(gradient(params, None, batch))


def theirs(model: Any, length: int) -> Callable[[], Any]:
    ids = torch.cat([torch.arange(PROMPT).repeat(ROLLOUTS, 1), torch.tensor(replies(length))], 1)
    parts = ids.split(max(1024 // length, 1))
    return lambda: [model(x, labels=x, use_cache=False).loss.backward() for x in parts]


def recurrent_part(length: int) -> Callable[[], Any]:
    """Attention is quadratic, so the recurrent part of a layer is also timed alone."""
    shape = read_architecture(random_model("qwen3_5_text", **QWEN).config.to_dict())
    network = Network(shape, Model(), make_mesh(Mesh()))
    params, x = network.random_params(0), jax.random.normal(jax.random.key(0), (1, length, 512))
    states = KVCache.empty(shape, "float32", 1, 0).by_layer()[-1]
    past = Recurring(states, offsets=jax.numpy.arange(length)[None])  # type: ignore[arg-type]

    def loss(own: Any, x: jax.Array) -> jax.Array:
        layer = network.bind(params | {"layers": params["layers"] | own}).layers
        return (layer.recur(x, past, False)[0] ** 2).sum()

    gradient, own = jax.jit(jax.grad(loss, (0, 1))), layer_of(params["layers"], shape, 0)
    return lambda: jax.block_until_ready(gradient(own, x))


def ratio(first: Callable[[], Any], second: Callable[[], Any]) -> str:
    """The first turn of each compiles, and is left out."""

    def seconds(function: Callable[[], Any]) -> float:
        began = time.perf_counter()
        function()
        return time.perf_counter() - began

    return spread([seconds(first) / seconds(second) for _ in range(4)][1:])


if __name__ == "__main__":
    qwen = random_model("qwen3_5_text", **QWEN)
    few, many = (ours(random_model("qwen3_moe", **MIXTURE, num_experts=n), 256) for n in (4, 16))
    pairs = {
        "a recurrent part, 2,560 tokens over 256": (recurrent_part(2560), recurrent_part(256)),
        "transformers over ours, 256 tokens": (theirs(qwen, 256), ours(qwen, 256)),
        "transformers over ours, 2,560 tokens": (theirs(qwen, 2560), ours(qwen, 2560)),
        "16 experts over 4": (many, few),
    }
    print_table(["Time", "Ratio"], ([name, ratio(*pair)] for name, pair in pairs.items()))
