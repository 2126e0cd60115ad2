"""The main job on real input: fine-tuning, then RL, then an adapter for peft."""

import json

import pytest
import safetensors.torch
import torch

from adaroll_jax import export, load_config, train
from tests.model.test_smollm2 import NAME, folder  # noqa: F401 (it skips without the hub)
from tests.training.test_example import loaded_by_peft

REPLY_TOKENS = 64
SETTINGS = {
    "Model.source": NAME,
    "Model.lora_rank": 8,
    "Model.lora_targets": ["v_proj", "down_proj"],
    "Data.prompt": "{question}",
    "WarmStart.steps": 7,
    "WarmStart.batch_size": 4,
    "WarmStart.learning_rate": 3e-3,
    "Run.steps": 2,
    "Run.eval_every": 0,
    "Run.keep_checkpoints": 3,
    "Run.checkpoint_every": 1,
    "Allocation.strategy": "uniform",
    "Allocation.batch_size": 4,
    "Allocation.group_size": 3,
    "Allocation.waves": 4,
    "Sampling.max_new_tokens": REPLY_TOKENS,
    "Sampling.temperature": 1.0,
    "Sampling.halvings": 0,
    "Optimizer.learning_rate": 1e-4,
}


def shortest(file, count):
    rows = map(json.loads, file.read_text().splitlines())
    return sorted(rows, key=lambda row: len(row["question"]) + len(row["answer"]))[:count]


@pytest.mark.slow
@pytest.mark.usefixtures("folder", "optimised")
def test_smollm2_is_fine_tuned_takes_rl_steps_and_gives_its_replies_in_peft(gsm8k, tmp_path):
    rows, unseen = shortest(gsm8k / "train.jsonl", 4), shortest(gsm8k / "test.jsonl", 2)
    # RL takes the rows that were shown, so that a model this small gets some of them right.
    result = train(
        load_config("smollm2-gsm8k").replace(SETTINGS),
        tmp_path / "run",
        data=rows,
        eval_data=unseen,
        demonstrations=[{"prompt": x["question"], "completion": x["answer"]} for x in rows],
    )
    losses = [row["loss"] for row in result.warm_start if "loss" in row]
    assert losses[-1] < losses[0] / 2
    assert [row["step"] for row in result.metrics] == [1, 2]
    assert any(row["grad_norm"] > 0 for row in result.metrics)

    result.model.export(tmp_path / "2", adapter=True)
    export(tmp_path / "run", tmp_path / "1", step=1, adapter=True)
    before, after = (
        safetensors.torch.load_file(tmp_path / step / "adapter_model.safetensors") for step in "12"
    )
    assert not any(torch.equal(before[name], after[name]) for name in after)

    theirs, tokenizer = loaded_by_peft(tmp_path / "2")

    def reply(question):
        chat = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        whole = theirs.generate(**ids, do_sample=False, max_new_tokens=REPLY_TOKENS)[0]
        return tokenizer.decode(whole[ids["input_ids"].shape[1] :], skip_special_tokens=True)

    questions = [rows[0]["question"], unseen[0]["question"]]
    replies = result.model.generate(questions, temperature=0)
    assert replies == list(map(reply, questions))
    assert "<<" in replies[0]  # as GSM8K marks its sums
    with theirs.disable_adapter():
        assert "<<" not in reply(questions[0])
