import peft
import pytest
import torch
import transformers

from examples import before_and_after
from tests.model.test_smollm2 import folder  # noqa: F401 (it skips without the hub)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised", "folder")
def test_peft_gives_the_text_of_the_exported_adapter(tmp_path):
    model = before_and_after.main(str(tmp_path)).model
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(
        tmp_path / "adapter", dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    assert all(x.any() for name, x in theirs.named_parameters() if "lora_B" in name)

    def greedy(system, question):
        chat = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        reply = theirs.generate(**ids, do_sample=False, max_new_tokens=8)[0]
        return tokenizer.decode(reply[ids["input_ids"].shape[1] :], skip_special_tokens=True)

    assert model.generate("35 + 7", temperature=0) == greedy("Add.", "35 + 7")
    assert "Paris" in greedy("Be helpful.", "What is the capital of France?")
