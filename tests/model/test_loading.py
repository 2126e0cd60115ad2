import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from adaroll_jax import InputError
from adaroll_jax.model.rope import Rope
from tests.models import load, load_reference, logits_of, write_model

TOKENS = np.random.default_rng(0).integers(24, size=(2, 300))


def assert_same_logits(folder, reference_folder=None):
    model, params = load(folder)
    with torch.no_grad():
        expected = load_reference(reference_folder or folder)(torch.tensor(TOKENS)).logits
    np.testing.assert_allclose(logits_of(model.network, params, TOKENS), expected, atol=1e-4)
    return params


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "model")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": False, "num_key_value_heads": 4, "head_dim": 12},
        {"dtype": torch.bfloat16, "shard_size": "10KB", "rms_norm_eps": 1e-2},
    ],
    ids=["tied", "untied", "bfloat16-shards"],
)
def test_logits_equal_those_of_transformers(tmp_path, changes):
    params = assert_same_logits(write_model(tmp_path, **changes))
    assert {weight.dtype.name for weight in jax.tree.leaves(params)} == {"float32"}


LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA_3_ROPE | {"rope_theta": 5e5}, "head_dim": 64}),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": False, "shard_size": "10KB"}),
    ],
)
def test_each_family_equals_transformers_at_long_positions(tmp_path, family, changes):
    write_model(tmp_path, family, max_position_embeddings=131072, **changes)
    model, params = load(tmp_path)
    tokens = np.random.default_rng(0).integers(24, size=(1, 3000))
    with torch.no_grad():
        expected = load_reference(tmp_path)(torch.tensor(tokens)).logits
    np.testing.assert_allclose(logits_of(model.network, params, tokens), expected, atol=1e-3)


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
def test_llama_3_2s_frequencies_equal_the_references(head_size, spelling):
    config = transformers.LlamaConfig(
        head_dim=head_size,
        max_position_embeddings=131072,
        rope_parameters=LLAMA_3_ROPE | {"rope_theta": 5e5},
    )
    expected = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq
    rope = Rope.from_hugging_face({spelling: LLAMA_3_ROPE, "rope_theta": 5e5})
    np.testing.assert_allclose(rope.frequencies(head_size), expected, rtol=1e-6)
    assert Rope(5e5).frequencies(head_size)[-1] == pytest.approx(32 * expected[-1].item())


def test_rope_theta_is_read_in_either_spelling(tmp_path):
    new = write_model(
        tmp_path / "new", rope_parameters={"rope_type": "default", "rope_theta": 50.0}
    )
    old = shutil.copytree(new, tmp_path / "old")
    edit_config(old, rope_parameters=None, rope_theta=50.0)
    assert_same_logits(new)
    assert_same_logits(old, new)


def test_a_tied_model_that_stores_its_head_has_one_parameter(folder, llama_folder):
    weights = safetensors.torch.load_file(llama_folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    assert "unembed" not in assert_same_logits(folder, llama_folder)


def test_bfloat16_arithmetic_is_near_float32(llama_folder):
    exact, rounded = (
        logits_of(model.network, params, TOKENS[:, :20])
        for model, params in (load(llama_folder), load(llama_folder, dtype="bfloat16"))
    )
    assert rounded.dtype == np.float32
    assert 1e-4 < np.abs(exact - rounded).mean() < 0.03


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "dynamic"}}, "RoPE type"),
        ({"rope_scaling": {"type": "llama3"}}, "lacks 'factor'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "qwen2"}, "lack model.layers.0.self_attn.k_proj.bias"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
        ({"intermediate_size": 64}, "has shape"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(folder, changes, cause):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=cause):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-50])
    with pytest.raises(InputError, match=name):
        load(folder)
    (folder / name).unlink()
    with pytest.raises(InputError, match=name):
        load(folder)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it needs Linux")
def test_a_loaded_model_keeps_none_of_its_files_in_memory(llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    model, _ = load(folder)
    assert model.folder.path == folder
    assert str(folder) not in Path("/proc/self/maps").read_text()
