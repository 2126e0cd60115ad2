"""Every program of a step lowers for each kind of accelerator. That needs no compiler for one."""

import dataclasses
from types import SimpleNamespace

import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from adaroll_jax import load_config
from adaroll_jax.devices.largest_step import LargestStep
from adaroll_jax.devices.rehearsal import Rehearsal
from adaroll_jax.model.architecture import SlidingWindow
from adaroll_jax.model.kernels import choose_kernels
from adaroll_jax.model.known_shapes import QWEN_3_4B
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network

DEVICES = {
    "tpu": SimpleNamespace(platform="tpu", device_kind="TPU v5 lite"),
    "cuda": SimpleNamespace(platform="gpu", compute_capability="9.0"),
}


@pytest.mark.parametrize(("platform", "kernel"), [("tpu", "@tpu_custom_call"), ("cuda", "fmha")])
def test_every_program_lowers(platform, kernel, monkeypatch):
    texts = {}

    def lowered(self, traced, given):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        texts[traced.fun_name] = texts.get(traced.fun_name, "") + text
        return traced.out_info, 0

    monkeypatch.setattr(Rehearsal, "_compile", lowered)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 90800)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    device = DEVICES[platform]
    monkeypatch.setattr(
        "adaroll_jax.model.network.choose_kernels", lambda *x: choose_kernels(*x[:3], device)
    )
    changes = ["Model.dtype = 'bfloat16'", "Objective.kl = 0.1", "Allocation.batch_size = 1"]
    config = load_config("qwen3-4b-math-long", [*changes, "Sampling.max_new_tokens = 2000"])
    window = SlidingWindow(512, (0,), QWEN_3_4B.rope)
    shape = dataclasses.replace(QWEN_3_4B, layers=2, window=window)
    network = Network(shape, config.model, make_mesh(config.mesh), memory=14 * 2**30)
    network.on_cpu, network.compiler_options = False, None
    step = LargestStep(config, network)
    list(step.phases())

    assert step.descent.moments_on_host
    engine = {
        "decoding_weights",
        "empty",
        "copy",
        "read",
        "prefill",
        "write",
        "resized_layer",
        "decode",
    }
    assert texts.keys() == engine | {"_score_bundle", "no_totals", "add_bundle", "_apply"}
    fused = {name for name, text in texts.items() if kernel in text}
    assert fused == {"prefill", "_score_bundle", "add_bundle"} | (
        {"decode"} if platform == "tpu" else set()
    )
