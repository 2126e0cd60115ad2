from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adaroll_jax import InputError, Mesh
from adaroll_jax.model.attention import Context, KeyValues, attend_rows, plain_attention
from adaroll_jax.model.decoder import decoding_weights, next_logits
from adaroll_jax.model.kernels import blocked_attention, cudnn_attention, splash_attention
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.sampling.slots.pool import empty_pool
from tests.model.stand_ins import interpreted, through_xla
from tests.models import load, logits_of, write_model


def attention_and_gradients(kernel, window=None):
    """Of packed rows after prompts, one of them empty."""
    rng = np.random.default_rng(0)

    def key_values(rows, length):
        keys, values = rng.normal(size=(2, rows, 2, length, 8)).astype(np.float32)
        return KeyValues(keys, values)

    def total(queries, own, stored):
        prompt = Context(stored, jnp.array([6, 0, 3]), jnp.array([1, 0, 1]))
        offsets = jnp.array([[0, 1, 2, 3, 4], [0, 1, 0, 1, 2], [0, 0, 1, 0, 0]])
        attended, _ = attend_rows(
            queries, own, offsets=offsets, prompt=prompt, kernel=kernel, window=window
        )
        return jnp.sin(attended).sum(), attended

    queries = rng.normal(size=(3, 4, 5, 8)).astype(np.float32)
    return jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(
        queries, key_values(3, 5), key_values(2, 6)
    )


def test_the_call_that_reaches_cudnn_equals_plain_attention():
    fused = attention_and_gradients(partial(through_xla(cudnn_attention), mesh=make_mesh(Mesh())))
    chex.assert_trees_all_close(fused, attention_and_gradients(plain_attention), atol=1e-5)


def test_blocks_of_queries_equal_plain_attention(monkeypatch):
    monkeypatch.setattr("adaroll_jax.model.kernels.SHORTEST_BLOCK", 2)
    for window in (None, 3):
        found, expected = (
            attention_and_gradients(x, window) for x in (blocked_attention, plain_attention)
        )
        chex.assert_trees_all_close(found, expected, atol=1e-5)


def long_rows_and_gradients():
    """A jitted function of a kernel, and its other arguments."""
    rng = np.random.default_rng(0)
    queries, keys, values = rng.normal(size=(3, 2, 4, 130, 128)).astype(np.float32)
    own = KeyValues(keys[:, :2], values[:, :2])
    stored = KeyValues(keys[:, 2:, :70], values[:, 2:, :70])
    offsets = np.array([[*range(100), *range(30)], range(130)])

    def total(queries, own, stored, kernel):
        prompt = Context(stored, jnp.array([0, 65]), jnp.array([1, 0]))
        return jnp.sin(
            attend_rows(queries, own, offsets=offsets, prompt=prompt, kernel=kernel)[0]
        ).sum()

    return jax.jit(jax.value_and_grad(total, (0, 1, 2)), static_argnums=3), (queries, own, stored)


def test_the_tpus_kernel_equals_plain_attention():
    program, arrays = long_rows_and_gradients()
    found = program(*arrays, partial(interpreted(splash_attention), mesh=make_mesh(Mesh())))
    chex.assert_trees_all_close(found, program(*arrays, plain_attention), atol=1e-4, rtol=1e-4)


def test_the_tpus_kernel_lowers_for_a_tpu_forwards_and_backwards():
    """As far as JAX goes without libtpu, which test_plan needs."""
    program, arrays = long_rows_and_gradients()
    traced = program.trace(*arrays, partial(splash_attention, mesh=make_mesh(Mesh())))
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 3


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
    step, cache = jax.jit(partial(next_logits, network)), empty_pool(network, 1, 3, 8).cache
    for at, expected in enumerate(logits_of(network, params, tokens).swapaxes(0, 1)):
        logits, cache, _ = step(weights, tokens[:, at], cache, np.full(3, at))
        np.testing.assert_allclose(logits, expected, atol=within)
