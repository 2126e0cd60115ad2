from functools import partial

import jax
import numpy as np
import pytest

from adaroll_jax import InputError
from adaroll_jax.model.decoder import decoding_weights, next_logits
from adaroll_jax.sampling.paged import store
from tests.models import load, logits_of, write_model


def test_cudnn_is_refused_without_a_gpu():
    with pytest.raises(InputError, match="needs a GPU and bfloat16, not a CPU"):
        load("tiny", attention="cudnn")


@pytest.mark.parametrize(
    ("family", "platform", "dtype", "within"),
    [
        ("qwen2", "cpu", "float32", 1e-4),
        ("qwen3", "tpu", "float32", 1e-4),
        ("llama", "gpu", "bfloat16", 0.15),
    ],
)
def test_a_token_at_a_time_equals_whole_rows(
    tmp_path, monkeypatch, family, platform, dtype, within
):
    model, params = load(write_model(tmp_path, family), lora_rank=2, dtype=dtype)
    params = jax.tree.map(lambda x: x + 0.02, params)  # so that the adapters count
    network, tokens = model.network, np.random.default_rng(0).integers(24, size=(3, 6))
    monkeypatch.setattr(network, "on_cpu", platform == "cpu")  # it chooses the weights' layout
    weights = jax.jit(partial(decoding_weights, network))(params)
    step, cache = jax.jit(partial(next_logits, network)), store.empty(network, 2, 1, 9)
    table = np.random.default_rng(0).permutation(9).reshape(3, 3)
    for at, expected in enumerate(logits_of(network, params, tokens).swapaxes(0, 1)):
        logits, cache, _ = step(weights, tokens[:, at], cache, table, np.full(3, at))
        np.testing.assert_allclose(logits, expected, atol=within)
