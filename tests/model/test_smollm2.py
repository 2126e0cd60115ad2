"""The real model, beside transformers."""

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from adaroll_jax import load_model
from adaroll_jax.episodes.tool import Tool
from adaroll_jax.grpo.scorer import Scorer
from adaroll_jax.model.call_format import Call
from adaroll_jax.model.chat import Turn
from adaroll_jax.model.dialogue import Dialogue
from adaroll_jax.model.folder import ModelFolder
from adaroll_jax.sampling.distribution import TokenDistribution
from examples import calculator
from tests.model.test_score import scored_by_transformers
from tests.models import encode_prompts, load, load_reference, logits_of, make_programs, sample

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is 12 + 7?",
    "A baker sells 14 loaves a day at $3 each. How much does she earn in 6 days?",
    "Say hi.",
]


@pytest.fixture(scope="module")
def folder():
    try:
        huggingface_hub.hf_hub_download(NAME, "config.json")
    except OSError as error:
        pytest.skip(f"the hub did not supply {NAME}: {error}")
    return ModelFolder.find(NAME).path


@pytest.fixture(scope="module")
def smollm2(folder):
    return load(NAME)


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder)


@pytest.fixture(scope="module")
def prompts(smollm2):
    return encode_prompts(smollm2[0].tokenizer, QUESTIONS, chat=True)


def test_chat_template(folder, prompts):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert prompts == tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def test_logits(smollm2, reference, prompts):
    model, params = smollm2
    tokens = np.concatenate(prompts * 3)[None]
    with torch.no_grad():
        expected = reference(torch.tensor(tokens)).logits
    logits = logits_of(model.network, params, tokens)
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


def test_greedy_decoding(smollm2, reference, prompts):
    model, params = smollm2
    greedy = TokenDistribution(model.tokenizer.vocab_size, temperature=0)
    # The third is a refill. The cache starts at full width, since each width compiles for long.
    programs = make_programs(model, greedy, slots=2, max_new_tokens=32, decode_steps=32)
    rollouts = sample(programs, params, prompts, 1)
    for prompt, tokens, length in zip(prompts, rollouts.tokens, rollouts.length, strict=True):
        expected = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)
        assert tokens[:length].tolist() == expected[0, len(prompt) :].tolist()
    assert rollouts.length.min() < 32


def test_sampler_and_trainer_give_the_same_log_probabilities(smollm2, prompts):
    model, params = smollm2
    distribution = TokenDistribution(model.tokenizer.vocab_size, temperature=0.7)
    programs = make_programs(model, distribution, max_new_tokens=24, decode_steps=24)
    rollouts = sample(programs, params, prompts, [1, 3, 2])
    batch, mask = rollouts.minibatch(np.ones(6)), rollouts.mask
    assert len(batch.prompts.shared) > 20  # the template's system message
    scored = Scorer(model.network, distribution, 2)(params, batch)
    np.testing.assert_allclose(scored[mask], rollouts.logprobs[mask], atol=1e-3, rtol=0)


def test_score_agrees_with_transformers(folder):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    chats.append([*chats[0], {"role": "assistant", "content": "20"}, *chats[2]])
    replies = ["12 + 7 = 19", "She earns 14 * 3 * 6 = $252.\n\nSo it is 252. " * 4, "", "Hé, 你好!"]
    model = load_model(NAME, ["Model.dtype = 'float32'"])
    expected = scored_by_transformers(folder, chats, replies, "<|im_end|>")
    for own, theirs in zip(model.score([*QUESTIONS, chats[3]], replies), expected, strict=True):
        np.testing.assert_allclose(own, theirs, atol=1e-3, rtol=0, strict=True)


def test_it_calls_the_examples_calculator_and_reports_the_result(smollm2, reference):
    tokenizer = smollm2[0].tokenizer
    dialogue = Dialogue(tokenizer, tokenizer.template({}), [Tool(calculator.multiply).schema])
    *shown, question = (Turn(**message) for message in calculator.row(612, 407)["prompt"])
    earlier = [Turn("system", dialogue.offer), *shown]
    (tokens,) = encode_prompts(tokenizer, [question.content], chat=True, earlier=earlier)

    def reply():
        whole = reference.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=48)
        tokens.extend(ids := whole[0, len(tokens) :].tolist())
        return tokenizer.decode_reply(ids)

    assert dialogue.call_format.calls(reply()) == [Call("multiply", {"a": 612, "b": 407})]
    tokens += dialogue.between(tokens[-1], [Turn("tool", str(612 * 407))], "")
    assert calculator.right(reply(), 612 * 407)
