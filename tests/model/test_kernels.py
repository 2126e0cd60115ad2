"""Each attention kernel against a dense softmax, and what a device is given."""

import itertools
from functools import partial
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

from adaroll_jax.model import kernels, paged_attention
from adaroll_jax.model.attention import NO_WINDOW, Context, KeyValues, attend_rows
from adaroll_jax.model.blocked_attention import blocked_attention
from adaroll_jax.model.network import _CPU_OPTIONS
from tests.model.stand_ins import interpreted, through_xla

WIDTH, LENGTHS, PROMPT_LENGTHS = 260, np.array([260, 31, 130]), np.array([0, 70, 9])


def long_rows(attend):
    """The result and the gradients of `attend(queries, own, prompt)`, for the real tokens."""
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(3, 4, WIDTH, 128)).astype(np.float32)
    own, stored = (KeyValues(*rng.normal(size=(2, 3, 2, n, 128)).astype("f4")) for n in (WIDTH, 70))

    def total(queries, own, stored):
        attended = attend(queries, own, Context(stored, PROMPT_LENGTHS, np.arange(3)))
        attended = jnp.where(np.arange(WIDTH)[:, None] < LENGTHS[:, None, None, None], attended, 0)
        return jnp.sin(attended).sum(), attended

    return jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(queries, own, stored)


def dense(queries, own, prompt, window):
    rows = []
    for row, before in enumerate(PROMPT_LENGTHS):
        keys, values = (
            jnp.concatenate([x[row, :, :before], y[row]], axis=1).repeat(2, axis=0)
            for x, y in zip(prompt.stored, own, strict=True)
        )
        back = before + np.arange(WIDTH)[:, None] - np.arange(before + WIDTH)
        scores = queries[row] @ keys.mT / 128**0.5
        rows.append(jax.nn.softmax(scores, where=(back >= 0) & (back < window)) @ values)
    return jnp.stack(rows)


CAUSAL = {
    "blocks": partial(blocked_attention, size=32),
    "cudnn": through_xla(partial(kernels._unless_windowed, kernels.cudnn_attention)),
    "splash": interpreted(kernels.splash_attention),
}


@pytest.mark.parametrize(
    ("name", "window"),
    [*((x, None) for x in CAUSAL), ("blocks", 40), ("cudnn", 40), ("cudnn", NO_WINDOW)],
)
def test_a_kernel_for_long_rows_equals_a_dense_softmax(name, window, monkeypatch):
    if window == NO_WINDOW:  # each head then goes in a call of its own
        monkeypatch.setattr(kernels, "MOST_WORKSPACE", 1)

    def attend(queries, own, prompt):
        options = {"kernel": CAUSAL[name], "lengths": LENGTHS, "window": window}
        return attend_rows(queries, own, prompt=prompt, **options)[0]

    expected = long_rows(partial(dense, window=window or NO_WINDOW))
    chex.assert_trees_all_close(long_rows(attend), expected, atol=1e-4, rtol=1e-4)


def test_cudnns_workspace_is_bounded_as_far_as_the_heads_allow():
    assert kernels.cudnn_calls(8, 32, 8, 1024) == (1, 2 * 8 * 32 * 1024**2)
    assert kernels.cudnn_calls(1, 32, 8, 9216) == (4, 2 * 8 * 9216**2)
    assert kernels.cudnn_calls(1, 32, 8, 17_408) == (8, 2 * 4 * 17_408**2)


@pytest.mark.parametrize(
    ("capability", "head_size", "is_fused"),
    [
        ("7.5", 128, 0),
        ("8.6", 128, 1),
        ("8.6", 256, 0),
        ("9.0", 256, 1),
        ("12.0", 256, 0),
        ("12.0", 128, 1),
    ],
)
def test_a_gpu_gets_cudnn_by_default_if_its_backward_pass_takes_the_heads(
    capability, head_size, is_fused
):
    gpu = SimpleNamespace(platform="gpu", compute_capability=capability)
    chosen = kernels.choose_kernels("auto", jnp.dtype("bfloat16"), head_size, gpu)
    assert chosen.names[0] == (kernels.CUDNN if is_fused else kernels.BLOCKS)


PAGED = {
    "live": paged_attention.over_live_pages,
    "whole": paged_attention.over_the_pool,
    "window": partial(paged_attention.over_a_window, window=20),
    "tpu": partial(kernels.tpu_paged_attention, device_kind="TPU v5 lite"),
}


@pytest.mark.parametrize("name", PAGED)
def test_a_kernel_over_pages_equals_a_loop_over_the_live_positions(name, monkeypatch):
    monkeypatch.setattr(pallas, "pallas_call", partial(pallas.pallas_call, interpret=True))
    rng, ends = np.random.default_rng(0), np.array([1, 0, 50, 96, 33], np.int32)
    pool = KeyValues(*rng.normal(size=(2, 2, 40, 16, 128)).astype(np.float32))
    queries = rng.normal(size=(5, 4, 128)).astype(np.float32)
    table = rng.permutation(40)[:30].reshape(5, 6).astype(np.int32)
    table[1] = table[0]  # an idle row's entries are any pages
    if name == "window":  # which must not read the pages before it
        pool.values[:, table[3, :4]] = np.nan
    found = jax.jit(PAGED[name], compiler_options=_CPU_OPTIONS)(queries, pool, table, ends)
    assert np.isfinite(found).all()
    for row, head in itertools.product(np.flatnonzero(ends), range(4)):
        start = max(ends[row] - 20, 0) if name == "window" else 0
        keys, values = (x[head // 2, table[row]].reshape(-1, 128)[start : ends[row]] for x in pool)
        weights = np.exp(keys @ queries[row, head] / 128**0.5)
        within = 0.02 if name == "tpu" else 1e-5  # a TPU's is bfloat16
        np.testing.assert_allclose(found[row, head], weights @ values / weights.sum(), atol=within)
