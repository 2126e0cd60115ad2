"""A script for `GRPOTrainer` on a pretrained model, with only the class changed."""

import string

import datasets
import huggingface_hub
import numpy as np
import peft
import pytest
import trl

from adaroll_trl import AdaRollTrainer
from tests.solver.trl.runs import logged

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def starts_with_a_vowel(completions, **_):
    return [float(text.lstrip().startswith(tuple("aeiou"))) for text in completions]


def test_smollm2_learns_to_start_with_a_vowel(tmp_path):
    try:
        huggingface_hub.hf_hub_download(NAME, "config.json")
    except OSError as error:
        pytest.skip(f"the hub did not supply {NAME}: {error}")
    prompts = [f"{letter} is" for letter in string.ascii_letters]
    config = trl.GRPOConfig(
        str(tmp_path),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
        max_steps=5,
        learning_rate=1e-2,
        num_generations=4,
        per_device_train_batch_size=32,
        max_completion_length=1,
    )
    trainer = AdaRollTrainer(
        model=NAME,
        reward_funcs=starts_with_a_vowel,
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        # The backward pass then stops after the last few of the 30 layers.
        peft_config=peft.LoraConfig(
            r=4, target_modules=["v_proj", "down_proj"], layers_to_transform=[26, 27, 28, 29]
        ),
        strategy="curriculum",
    )
    trainer.train()
    rewards = logged(trainer, "reward")
    assert np.mean(rewards[-2:]) > np.mean(rewards[:2]) + 0.3, rewards
