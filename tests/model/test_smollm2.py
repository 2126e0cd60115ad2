"""The real model, beside transformers."""

import huggingface_hub
import jax
import numpy as np
import pytest
import torch
import transformers

from adaroll_jax import Data
from adaroll_jax.episodes.call_format import Call
from adaroll_jax.episodes.dialogue import Dialogue
from adaroll_jax.episodes.tool import Tool
from adaroll_jax.grpo.logprobs import packed_logprobs
from adaroll_jax.model.chat import Turn
from adaroll_jax.model.folder import ModelFolder
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import prefill, prefill_shared
from examples import calculator
from tests.models import encode_prompts, load, load_reference, logits_of, make_sampler, sample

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
    sampler = make_sampler(model, greedy, slots=2, max_new_tokens=32, decode_steps=32)
    _, rollouts = sample(sampler, params, prompts, 1)
    for prompt, tokens, length in zip(prompts, rollouts.tokens, rollouts.length, strict=True):
        expected = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)
        assert tokens[:length].tolist() == expected[0, len(prompt) :].tolist()
    assert rollouts.stopped.any()


def test_sampler_and_trainer_give_the_same_log_probabilities(smollm2, prompts):
    model, params = smollm2
    distribution = TokenDistribution(model.tokenizer.vocab_size, temperature=0.7)
    sampler = make_sampler(model, distribution, max_new_tokens=24, decode_steps=24)
    padded, rollouts = sample(sampler, params, prompts, np.array([1, 3, 2]))
    mask = rollouts.mask
    assert len(padded.shared) > 20  # the template's system message

    @jax.jit
    def score(params):
        shared, _ = prefill_shared(model.network, params, padded.shared)
        prefixes, _ = prefill(model.network, params, padded, shared)
        rows = rollouts.group_id, rollouts.tokens[:, None], mask[:, None]  # one rollout in each
        return packed_logprobs(model.network, distribution, padded, params, prefixes, *rows)[0]

    scored = score(params)[:, 0]
    np.testing.assert_allclose(scored[mask], rollouts.logprobs[mask], atol=1e-3, rtol=0)


def test_it_calls_the_examples_calculator_and_reports_the_result(smollm2, reference):
    tokenizer = smollm2[0].tokenizer
    dialogue = Dialogue(tokenizer, Data(), [Tool(calculator.multiply).schema])
    *shown, question = (Turn(**message) for message in calculator.row(612, 407)["prompt"])
    earlier = [Turn("system", dialogue.offer), *shown]
    (tokens,) = encode_prompts(tokenizer, [question.content], chat=True, earlier=earlier)

    def reply():
        whole = reference.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=48)
        tokens.extend(ids := whole[0, len(tokens) :].tolist())
        return tokenizer.decode_reply(ids)

    assert dialogue.call_format.calls(reply()) == [Call("multiply", {"a": 612, "b": 407})]
    tokens += dialogue.between(tokens[-1], [Turn("tool", str(612 * 407))])
    assert calculator.right(reply(), 612 * 407)
