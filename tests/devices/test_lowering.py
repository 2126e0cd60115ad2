"""Every program of a step lowers for each kind of accelerator. That needs no compiler for one."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from adaroll_jax import Model, load_config
from adaroll_jax.devices import largest_step
from adaroll_jax.devices.rehearsal import Rehearsal
from adaroll_jax.model.architecture import SlidingWindow
from adaroll_jax.model.base_model import shapes_of
from adaroll_jax.model.kernels import choose_kernels
from adaroll_jax.model.known_shapes import QWEN_3_4B
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.sampling.prompts import PromptShape
from tests.model.families import write_family

DEVICES = {
    "tpu": SimpleNamespace(platform="tpu", device_kind="TPU v5 lite"),
    "cuda": SimpleNamespace(platform="gpu", compute_capability="9.0"),
}
WINDOWED = dataclasses.replace(QWEN_3_4B, layers=2, window=SlidingWindow(512, (0,), QWEN_3_4B.rope))
OF_THE_ENGINE = {"decoding_weights", "empty", "copy", "read", "prefill", "write", "decode"}
OF_THE_UPDATE = {"no_totals", "prefill_shared", "add_bundle", "add_shared", "_apply"}


def lowered_step(monkeypatch, platform, shape, *changes, teacher=None):
    """The step, and the text of its programs by name."""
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
    monkeypatch.setattr(largest_step, "PromptShape", partial(PromptShape, shared=(0,) * 8))
    changes += ("Model.dtype = 'bfloat16'", "Sampling.max_new_tokens = 2000")
    changes += ("Allocation.strategy = 'uniform'", "Allocation.batch_size = 1")
    config = load_config("qwen3-4b-math-long", changes)

    def on_the_device(shape, settings):
        network = Network(shape, settings, make_mesh(config.mesh), memory=14 * 2**30)
        network.on_cpu, network.compiler_options = False, None
        return network

    teacher = teacher and on_the_device(teacher, Model(dtype="bfloat16"))
    step = largest_step.LargestStep(config, on_the_device(shape, config.model), None, teacher)
    list(step.phases())
    return step, texts


@pytest.mark.parametrize(("platform", "kernel"), [("tpu", "@tpu_custom_call"), ("cuda", "fmha")])
def test_every_program_lowers(platform, kernel, monkeypatch):
    step, texts = lowered_step(monkeypatch, platform, WINDOWED, "Objective.kl = 0.1")
    assert step.descent.moments_on_host
    assert texts.keys() == OF_THE_ENGINE | OF_THE_UPDATE | {"resized_layer", "_score_bundle"}
    fused = {name for name, text in texts.items() if kernel in text}
    assert fused == {"prefill", "_score_bundle", "add_bundle"} | (
        {"decode"} if platform == "tpu" else set()
    )


def test_a_recurrent_student_with_adapters_and_a_teacher_with_experts_lower(monkeypatch, tmp_path):
    student, teacher = (
        shapes_of(str(write_family(tmp_path / x, x, max_position_embeddings=4096)))
        for x in ("qwen3_5_text", "qwen3_moe")
    )
    changes = ("Model.lora_rank = 4", "Data.reward = 'adaroll_jax:grade'")
    _, texts = lowered_step(monkeypatch, "tpu", student, *changes, teacher=teacher)
    assert texts.keys() >= OF_THE_ENGINE | OF_THE_UPDATE
    assert "@tpu_custom_call" in texts["add_bundle"]
