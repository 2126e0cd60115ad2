import jax
import numpy as np
import peft
import pytest
import torch
import transformers

from adaroll_jax.model import lora
from adaroll_jax.runs.export import write_model
from examples import before_and_after
from tests.model.test_smollm2 import NAME, folder  # noqa: F401 (it skips without the hub)
from tests.models import load, logits_of


def loaded_by_peft(adapter):
    """It must find the base, and the tokenizer, from the adapter's folder alone."""
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    assert all(x.any() for name, x in theirs.named_parameters() if "lora_B" in name)
    return theirs, transformers.AutoTokenizer.from_pretrained(adapter)


def tokens_of(tokenizer, question):
    chat = [{"role": "system", "content": "Add."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


@pytest.mark.slow
def test_peft_gives_the_text_of_the_examples_adapter(llama_folder, tmp_path):
    result = before_and_after.main(str(tmp_path), f"Model.source = '{llama_folder}'")
    assert [row["step"] for row in result.metrics] == [2]
    theirs, tokenizer = loaded_by_peft(tmp_path / "adapter")
    ids = tokens_of(tokenizer, "35 + 7")
    reply = theirs.generate(**ids, do_sample=False, max_new_tokens=8)[0]
    expected = tokenizer.decode(reply[ids["input_ids"].shape[1] :], skip_special_tokens=True)
    assert result.model.generate("35 + 7", temperature=0) == expected != ""


@pytest.mark.slow
@pytest.mark.usefixtures("folder")
def test_peft_gives_the_logits_of_an_adapter_for_a_model_on_the_hub(tmp_path):
    model, params = load(NAME, lora_rank=8, lora_targets=["q_proj"])
    (adapters, base), rng = lora.split(params), np.random.default_rng(0)
    adapters = jax.tree.map(lambda x: rng.normal(0, 0.02, x.shape).astype(x.dtype), adapters)
    params = lora.join(adapters, base)
    write_model(model._replace(load_params=lambda: params), tmp_path, "float32", adapter=True)
    theirs, tokenizer = loaded_by_peft(tmp_path)
    assert theirs.peft_config["default"].base_model_name_or_path == NAME
    ids = tokens_of(tokenizer, "35 + 7")["input_ids"]
    with torch.no_grad():
        expected = theirs(ids).logits
        with theirs.disable_adapter():
            assert (theirs(ids).logits - expected).abs().max() > 0.1
    logits = logits_of(model.network, params, ids.numpy())
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
