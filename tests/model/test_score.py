"""`LanguageModel.score`, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from adaroll_jax import InputError, load_model
from tests.models import load_reference


def scored_by_transformers(folder, chats, replies, stop):
    model, tokenizer = load_reference(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for chat, reply in zip(chats, replies, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.encode(reply + stop, add_special_tokens=False)
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        yield logits.log_softmax(-1)[range(len(tokens)), tokens].detach().numpy()


@pytest.fixture(scope="module")
def model(llama_folder):
    settings = ["Data.system_prompt = '7'", "Sampling.temperature = 0.5", "Sampling.top_k = 2"]
    return load_model(llama_folder, settings)


def test_each_pair_is_scored_in_its_place_at_a_temperature_of_1(model, llama_folder, monkeypatch):
    monkeypatch.setattr("adaroll_jax.grpo.scorer.SEQUENCES_AT_ONCE", 2)
    texts, replies = ["1+2=", "hi", "1+2=", "3*3", "hi"], ["3 hi", "", "4", "9=9", "123"]
    chats = [[{"role": "system", "content": "7"}, {"role": "user", "content": x}] for x in texts]
    expected = list(scored_by_transformers(llama_folder, chats, replies, "<turn>"))
    for own, theirs in zip(model.score([*texts[:4], chats[4]], replies), expected, strict=True):
        np.testing.assert_allclose(own, theirs, atol=1e-5, strict=True)
    np.testing.assert_allclose(model.score(texts[0], replies[0]), expected[0], atol=1e-5)
    assert model.score([], []) == []


@pytest.mark.parametrize(
    ("prompts", "replies", "cause"),
    [
        (["hi", "hi"], ["1"], "one text for each of the 2 prompts"),
        (["hi", "hi"], "12", "one text for each of the 2 prompts"),
        (["hi"], [[7, 8]], "one text for each"),
        (["hi"], None, "replies must be a text or a list"),
        (None, ["1"], "prompts must be a text or a list"),
        (["hi", 3], ["1", "2"], "prompt 2"),
        (["hi", "hi"], ["1", "1" * 2048], "prompt 2 and its reply pass the model's 2048 positions"),
    ],
)
def test_bad_input_is_refused(model, prompts, replies, cause):
    with pytest.raises(InputError, match=cause):
        model.score(prompts, replies)
