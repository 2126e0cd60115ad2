"""Each family against transformers."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import peft
import pytest
import torch
import transformers

from adaroll_jax import InputError, Model, Objective
from adaroll_jax.grpo.gradient import Gradient
from adaroll_jax.model import lora
from adaroll_jax.model.known_shapes import QWEN_3_5_2B
from adaroll_jax.model.network import Network
from adaroll_jax.runs.export import write_model as write_out
from adaroll_jax.sampling.distribution import TokenDistribution
from tests.grpo import naive
from tests.model import on_eight_devices
from tests.model.families import (
    DELTA,
    FAMILIES,
    PLAIN_FAMILIES,
    PROMPTS,
    TOKENS,
    Stepped,
    edited,
    rounding,
    write_family,
)
from tests.models import (
    WORDS,
    load,
    load_reference,
    logits_of,
    make_programs,
    sample,
    write_tokenizer,
)

PARTIAL = {"partial_rotary_factor": 0.5}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("families")
    return {name: write_family(parent / name, name) for name in FAMILIES | PLAIN_FAMILIES}


loaded = functools.cache(load)


@functools.cache
def stepped(folder):
    return Stepped(*loaded(folder))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, folders):
    return (folder := folders[request.param]), *loaded(folder)


def assert_logits_match(reference, network, params):
    expected = reference(torch.tensor(TOKENS)).logits.detach()
    np.testing.assert_allclose(logits_of(network, params, TOKENS), expected, atol=5e-4)
    return expected


def test_logits_and_greedy_text_equal_those_of_transformers(family):
    (_, model, params), reference = family, load_reference(family[0])
    assert_logits_match(reference, model.network, params)
    programs = make_programs(
        model, TokenDistribution(24, temperature=0), stop_ids=(2,), decode_steps=8
    )
    rollouts = sample(programs, params, PROMPTS, 1)
    for index, prompt in enumerate(PROMPTS):
        ids = torch.tensor([prompt])
        whole = reference.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=8)
        assert rollouts.completion(index) == whole[0, len(prompt) :].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES | PLAIN_FAMILIES, indirect=True)
def test_the_sampler_the_update_and_transformers_agree_on_packed_unequal_groups(family, tmp_path):
    (folder, model, params), own_step = family, stepped(family[0])
    rollouts, batch, metrics = own_step.rollouts, own_step.batch, own_step.metrics
    reference, losses = load_reference(folder), []
    for index, group in enumerate(rollouts.group_id):
        prompt, reply = PROMPTS[group], rollouts.completion(index)
        logits = reference(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        own = logits[:, : len(WORDS)].log_softmax(-1)[range(len(reply)), reply]
        np.testing.assert_allclose(rollouts.logprobs[index, : len(reply)], own.detach(), atol=3e-4)
        losses.append(-batch.rows.advantage[index] * own.mean())
    torch.stack(losses).mean().backward()
    expected = naive.gradient_of(reference, model.network, tmp_path)
    chex.assert_trees_all_close(own_step.gradient, expected, atol=rounding(model), rtol=1e-3)
    assert len(batch.prompts.shared) >= 9
    assert own_step.preemptions
    assert metrics["logprob_gap"] < 2e-5
    assert metrics.get("routing_gap") == (0 if model.network.shape.routing else None)
    if model.network.shape.routing:  # the last layer's experts change places
        router = {"kernel": (x := params["layers"]["router"]["kernel"]).at[1].set(x[1, :, ::-1])}
        moved = params | {"layers": params["layers"] | {"router": router}}
        assert 0.3 < own_step.step(moved, None, batch)[0]["routing_gap"] < 0.55


def test_the_export_and_the_adapter_load_in_transformers_and_here(family, tmp_path):
    folder, rng = family[0], np.random.default_rng(0)
    model, params = load(folder, lora_rank=2, lora_alpha=2)
    adapters, base = lora.split(params)
    adapters = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype("f4"), adapters)
    model = model._replace(load_params=lambda: lora.join(adapters, base))
    write_out(model, tmp_path / "whole", "float32")
    write_out(model, tmp_path / "adapter", "float32", adapter=True)
    ours = logits_of(model.network, model.load_params(), TOKENS)
    adapted = peft.PeftModel.from_pretrained(load_reference(folder), tmp_path / "adapter")
    references = (load_reference(tmp_path / "whole"), adapted, load_reference(folder))
    gaps = [
        np.abs(x(torch.tensor(TOKENS)).logits.detach().numpy() - ours).max() for x in references
    ]
    assert max(gaps[:2]) < 1e-3 < 0.1 < gaps[2]
    chex.assert_trees_all_equal(load(tmp_path / "adapter")[1], model.load_params())


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_moe"])
def test_a_base_in_bfloat16_gives_the_sampler_and_the_update_like_figures(name, tmp_path):
    kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = write_family(
        tmp_path, name, dtype=torch.bfloat16, **kinds if name != "qwen3_moe" else {}
    )
    (model, params), distribution = (
        load(folder, lora_rank=2, dtype="bfloat16"),
        TokenDistribution(21),
    )
    rollouts = sample(make_programs(model, distribution), params, [[4, 5, 6]], 4)
    adapters, base = lora.split(params)
    metrics, gradient, *_ = Gradient(model.network, distribution, Objective(), 2)(
        adapters, base, rollouts.minibatch(np.ones(4))
    )
    assert model.network.has_narrow_base
    assert metrics["logprob_gap"] < 0.05
    assert all(np.abs(x["lora_b"]).max() > 0 for x in gradient["layers"].values())


@pytest.mark.slow
def test_eight_devices_give_what_one_gives(folders):
    parent, root = folders["smollm3"].parent, Path(__file__).parents[2]
    command = [sys.executable, "-m", on_eight_devices.__name__, parent]
    subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, cwd=root, check=True)
    for name, _, pieces, _ in on_eight_devices.CASES:
        many = list(np.load(parent / f"{name}-{pieces}.npz").values())
        within = 1e-5 if name == "smollm3" else rounding(loaded(folders[name])[0])
        chex.assert_trees_all_close(many, stepped(folders[name]).arrays(), atol=within, rtol=1e-4)


def test_the_text_part_of_a_model_that_reads_images_loads_and_exports(tmp_path):
    kinds = ["full_attention", "linear_attention", "linear_attention"]
    sizes = {"vocab_size": 24, "hidden_size": 32, "intermediate_size": 48, "eos_token_id": 2}
    text = DELTA | sizes | {"num_hidden_layers": 3, "num_attention_heads": 4, "layer_types": kinds}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.save_pretrained(tmp_path / "model")
    write_tokenizer(tmp_path / "model")
    model, params = load(tmp_path / "model")
    write_out(model, tmp_path / "out", "float32")
    for reference in (whole, load_reference(tmp_path / "out")):
        assert_logits_match(reference, model.network, params)


def test_the_presets_qwen3_5_has_the_published_number_of_weights(llama):
    shapes = Network(QWEN_3_5_2B, Model(), llama[0].network.mesh).param_shapes
    assert sum(x.size for x in jax.tree.leaves(shapes)) == 1_881_825_088


def test_gemma_in_the_published_models_spelling_loads(folders, tmp_path):
    published = {
        "sliding_window_pattern": 3,
        "rope_theta": 900.0,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    newer = ["rope_parameters", "layer_types", "_sliding_window_pattern"]
    model, params = load(folder := edited(folders["gemma3_text"], tmp_path / "a", published, newer))
    assert model.network.shape.window.layers == (0, 1)
    assert_logits_match(load_reference(folder), model.network, params)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma3_text", {"model_type": "gemma3"}, "reads images"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "softcapping"),
        ("gemma3_text", {"rope_parameters": {"full_attention": PARTIAL}}, "partial_rotary_factor"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("qwen3_5_text", {"model_type": "qwen3_5_moe"}, "qwen3_5_moe"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 6}, "sliding_attention"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_what_is_not_implemented_is_refused(folders, tmp_path, name, changes, cause):
    with pytest.raises(InputError, match=cause):
        load(edited(folders[name], tmp_path / "model", changes))


def test_an_adapter_on_the_experts_is_refused(folders):
    with pytest.raises(InputError, match="no up_proj that takes an adapter"):
        load(folders["qwen3_moe"], lora_rank=2, lora_targets=("up_proj",))
