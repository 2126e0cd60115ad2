"""Folders that peft has saved: what loads, what is refused, and what is exported."""

import json
import shutil
import warnings

import chex
import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from adaroll_jax import InputError, Mesh, Model
from adaroll_jax.model import lora
from adaroll_jax.model.base_model import open_model
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.tensors import open_tensors
from adaroll_jax.runs.export import write_model
from tests.model.families import DELTA, edited, write_family
from tests.models import TEMPLATE, WORDS, load, load_reference, logits_of, write_tokenizer

TOKENS = np.random.default_rng(0).integers(len(WORDS), size=(2, 9))
OTHER_TEMPLATE = TEMPLATE.replace("{{ m.role }}", "hi {{ m.role }}")
QWEN_CLASSES = [transformers.Qwen3_5ForConditionalGeneration, transformers.Qwen3_5ForCausalLM]
WEIGHTS = "adapter_model.safetensors"


def write_adapter(folder, model, targets=("v_proj", "up_proj"), **options):
    torch.manual_seed(0)
    how = {"r": 3, "lora_alpha": 5, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(target_modules=targets, **how | options)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder)
    return adapted


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def their_logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(TOKENS)).logits.numpy()


def our_logits(model, params):
    return logits_of(model.network, params, TOKENS)


def move_template_into_config(folder, template):
    (folder / "chat_template.jinja").unlink()
    edit(folder / "tokenizer_config.json", chat_template=template)


@pytest.fixture
def adapter(llama_folder, tmp_path):
    write_adapter(tmp_path / "peft", load_reference(llama_folder))
    return tmp_path / "peft"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """As it is released, with a model of images."""
    torch.manual_seed(0)
    text = DELTA | {"vocab_size": 24, "hidden_size": 32, "intermediate_size": 48, "eos_token_id": 2}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "full_attention_interval": 2}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    QWEN_CLASSES[0](config).save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    write_tokenizer(folder)
    return folder


@pytest.mark.parametrize("own", ["in its config", "without a vocabulary", "in a file", "none"])
def test_both_kinds_of_export_carry_the_adapters_template(adapter, tmp_path, own):
    write_tokenizer(adapter)
    move_template_into_config(adapter, None if own in ("in a file", "none") else OTHER_TEMPLATE)
    if own in ("without a vocabulary", "in a file"):
        (adapter / "tokenizer.json").unlink()
    if own == "in a file":
        (adapter / "chat_template.jinja").write_text(OTHER_TEMPLATE)
    model, expected = load(adapter)[0], None if own == "none" else OTHER_TEMPLATE
    assert model.tokenizer.chat_template == expected
    for out, alone in (("whole", False), ("alone", True)):
        write_model(model, tmp_path / out, "float32", adapter=alone)
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / out).chat_template == expected


def test_an_earlier_run_keeps_the_bases_template_and_its_empty_adapter(adapter, monkeypatch):
    monkeypatch.setattr("adaroll_jax.model.base_model.TEXT_VERSION", 4)
    (adapter / "chat_template.jinja").write_text(OTHER_TEMPLATE)
    safetensors.torch.save_file({}, adapter / WEIGHTS)
    model = open_model(Model(source=str(adapter)), make_mesh(Mesh()), text_version=3)
    assert model.tokenizer.chat_template == TEMPLATE


@pytest.mark.parametrize("kind", QWEN_CLASSES)
def test_a_qwen3_5_adapter_on_all_linear_maps_returns_to_its_class(qwen, tmp_path, kind):
    expected = their_logits(
        write_adapter(tmp_path / "peft", kind.from_pretrained(qwen), "all-linear")
    )
    base = kind.from_pretrained(qwen)
    assert np.abs(their_logits(base) - expected).max() > 0.01
    model, params = load(tmp_path / "peft")
    np.testing.assert_allclose(our_logits(model, params), expected, atol=1e-4)
    write_model(model, tmp_path / "out", "float32", adapter=True)
    with warnings.catch_warnings(action="error", category=UserWarning):  # of keys that do not fit
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    np.testing.assert_allclose(their_logits(adapted), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_a_new_qwen3_5_adapter_fits_either_class(qwen, tmp_path):
    model, params = load(qwen, lora_rank=2)
    (adapters, frozen), rng = lora.split(params), np.random.default_rng(0)
    adapters = jax.tree.map(lambda x: rng.normal(0, 0.02, x.shape).astype(x.dtype), adapters)
    params = lora.join(adapters, frozen)
    write_model(model._replace(load_params=lambda: params), tmp_path, "float32", adapter=True)
    chex.assert_trees_all_equal(load(tmp_path)[1], params)
    expected = our_logits(model, params)
    for kind in QWEN_CLASSES:
        base = kind.from_pretrained(qwen)
        assert np.abs(their_logits(base) - expected).max() > 0.01
        adapted = peft.PeftModel.from_pretrained(base, tmp_path)
        np.testing.assert_allclose(their_logits(adapted), expected, atol=1e-4)


def test_image_weights_under_the_language_model_are_dropped(qwen, tmp_path):
    file = shutil.copytree(qwen, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.torch.load_file(file).items()
    moved = {k.replace("model.visual.", "model.language_model.visual."): x for k, x in tensors}
    safetensors.torch.save_file(moved, file)
    chex.assert_trees_all_equal(load(file.parent)[1], load(qwen)[1])


def test_fused_experts_load_as_separate_ones_do(tmp_path):
    apart, fused = write_family(tmp_path / "apart", "qwen3_moe"), tmp_path / "fused"
    load_reference(apart).save_pretrained(fused, save_original_format=False)
    write_tokenizer(fused)
    stored = safetensors.torch.load_file(fused / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored
    chex.assert_trees_all_equal(load(fused)[1], load(apart)[1])
    name, piece = "model.layers.1.mlp.experts.4.up_proj.weight", np.s_[6:9, 16:]  # of one device
    chex.assert_trees_all_equal(
        *(open_tensors([x / "model.safetensors"])[name][piece] for x in (fused, apart))
    )


def test_an_adapter_in_bfloat16_gives_pefts_logits(adapter, llama_folder):
    tensors = safetensors.torch.load_file(adapter / WEIGHTS)
    safetensors.torch.save_file({k: x.bfloat16() for k, x in tensors.items()}, adapter / WEIGHTS)
    theirs = peft.PeftModel.from_pretrained(load_reference(llama_folder), adapter)
    np.testing.assert_allclose(our_logits(*load(adapter)), their_logits(theirs), atol=1e-4)


@pytest.mark.parametrize("targets", ["all-linear", ["all-linear"]])
def test_all_linear_adapts_the_maps_that_peft_does(llama_folder, tmp_path, targets):
    write_adapter(tmp_path / "peft", load_reference(llama_folder), "all-linear")
    model, _ = load(llama_folder, lora_rank=3, lora_targets=targets)
    write_model(model, tmp_path / "out", "float32", adapter=True)
    ours, theirs = (safetensors.torch.load_file(tmp_path / x / WEIGHTS) for x in ("out", "peft"))
    assert ours.keys() == theirs.keys()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lora_alpha": None}, "lora_alpha = None"),
        ({"lora_alpha": "16"}, "lora_alpha = '16'"),
        ({"lora_alpha": float("nan")}, "lora_alpha = nan"),
        ({"r": None}, "r = None"),
        ({"r": 0}, "r = 0"),
        ({"base_model_name_or_path": None}, "names no base"),
    ],
)
def test_a_config_that_cannot_be_used_is_refused_by_name(adapter, change, cause):
    edit(adapter / "adapter_config.json", **change)
    with pytest.raises(InputError, match=cause):
        load(adapter)


@pytest.mark.parametrize("beside_its_base", [False, True])
def test_an_adapter_without_tensors_is_refused(adapter, llama_folder, beside_its_base):
    if beside_its_base:
        shutil.copytree(llama_folder, adapter, dirs_exist_ok=True)
    safetensors.torch.save_file({}, adapter / WEIGHTS)
    with pytest.raises(InputError, match="holds no tensor"):
        load(adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    with pytest.raises(InputError, match="no other weight format"):
        load(adapter)


@pytest.mark.parametrize("config", [{"quantization_config": {"load_in_4bit": True}}, {}])
def test_a_quantised_base_is_named(adapter, llama_folder, tmp_path, config):
    base = edited(llama_folder, tmp_path / "four-bit", config)
    tensors = safetensors.torch.load_file(base / "model.safetensors")
    name = "model.layers.0.mlp.up_proj"
    tensors[f"{name}.qweight"] = tensors.pop(f"{name}.weight").int()
    safetensors.torch.save_file(tensors, base / "model.safetensors")
    edit(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    with pytest.raises(InputError, match=r"four-bit' \(base_model_name_or_path.* quantised"):
        load(adapter)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_resized_embeddings_are_refused_with_a_remedy_that_works(llama_folder, tmp_path):
    base, tokenizer = load_reference(llama_folder), write_tokenizer(tmp_path / "peft")
    tokenizer.add_tokens(list("abcdef"))
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = write_adapter(tmp_path / "peft", base)
    tokenizer.save_pretrained(tmp_path / "peft")
    with pytest.raises(InputError, match=r"embeddings were resized.*merge it with peft"):
        load(tmp_path / "peft")
    expected = their_logits(adapted)
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    np.testing.assert_allclose(our_logits(*load(tmp_path / "merged")), expected, atol=1e-4)
