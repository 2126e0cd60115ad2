import json

import numpy as np
import peft
import pytest
import torch

from adaroll_jax import InputError, export, train
from tests.models import WORDS, load, load_reference, logits_of
from tests.quick_runs import quick_config

TOKENS = np.random.default_rng(0).integers(len(WORDS), size=(2, 9))


@pytest.fixture
def adapter(llama_folder, tmp_path):
    torch.manual_seed(0)
    how = {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True}
    config = peft.LoraConfig(
        r=3, lora_alpha=5, init_lora_weights=False, task_type="CAUSAL_LM", **how
    )
    peft.get_peft_model(load_reference(llama_folder), config).save_pretrained(tmp_path / "peft")
    return tmp_path / "peft"


def assert_same_logits(base, adapter, model, params):
    theirs = peft.PeftModel.from_pretrained(load_reference(base), adapter)
    expected = theirs(torch.tensor(TOKENS)).logits.detach().numpy()
    np.testing.assert_allclose(logits_of(model.network, params, TOKENS), expected, atol=1e-4)
    return expected


def test_pefts_adapter_gives_its_logits_trains_on_and_goes_back(adapter, llama_folder, tmp_path):
    before = assert_same_logits(llama_folder, adapter, *load(adapter))
    config = quick_config(
        adapter, "Run.steps = 2", "Run.eval_every = 0", "Optimizer.learning_rate = 0.01"
    )
    trained = train(config, tmp_path / "run").model._model
    export(tmp_path / "run", tmp_path / "out", adapter=True)
    after = assert_same_logits(llama_folder, tmp_path / "out", trained, trained.load_params())
    assert np.abs(after - before).max() > 0.01
    described = json.loads((tmp_path / "out/adapter_config.json").read_text())
    layer = "model.layers.1"
    assert described["target_modules"] == [f"{layer}.mlp.up_proj", f"{layer}.self_attn.v_proj"]
    assert described["base_model_name_or_path"] == str(llama_folder)

    export(tmp_path / "run", tmp_path / "merged")
    merged = load_reference(tmp_path / "merged")(torch.tensor(TOKENS)).logits.detach()
    np.testing.assert_allclose(merged, after, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(adapter, change):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=f"has {next(iter(change))} ="):
        load(adapter)


@pytest.mark.parametrize("setting", [{"lora_alpha": 64}, {"lora_targets": ["k_proj"]}])
def test_a_setting_that_the_adapter_would_override_is_refused(adapter, setting):
    with pytest.raises(InputError, match=f"leave Model.{next(iter(setting))} out"):
        load(adapter, **setting)


@pytest.mark.parametrize(("rank", "rate"), [(0, 1e-6), (2, 1e-5)])
def test_the_default_rate_suits_lora(llama_folder, tmp_path, scripted, unsaved, rank, rate):
    config = quick_config(
        llama_folder, "Optimizer.learning_rate = None", f"Model.lora_rank = {rank}"
    )
    assert train(config, tmp_path).metrics[0]["learning_rate"] == pytest.approx(rate)
