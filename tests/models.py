"""Small models for tests."""

import dataclasses

import jax
import numpy as np
import tokenizers
import torch
import transformers

from adaroll_jax import Data, Mesh, Model, Sampling, Tally
from adaroll_jax.data.question import Question
from adaroll_jax.data.rendering import Renderer
from adaroll_jax.model.base_model import open_model
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.sampling.engine import Request
from adaroll_jax.sampling.prompts import PromptSet
from adaroll_jax.sampling.scheduler import schedule
from adaroll_jax.sampling.slots.engine import SlotEngine
from adaroll_jax.sampling.slots.programs import Programs

WORDS = ["<s>", "</s>", "<turn>", "<unk>", "hi", "user", "assistant", *"0123456789+-*="]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}{% generation %}assistant {% endgeneration %}{% endif %}"
)


def write_tokenizer(folder, *, bos=True):
    """With `bos`, it starts plain text and chats with <s>, as Llama's does; without, as Qwen's."""
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.Whitespace(), tokenizers.pre_tokenizers.Digits(True)]
    )
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(WORDS[:4])
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", **({"bos_token": "<s>"} if bos else {})
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_model(folder, family="llama", *, dtype=torch.float32, shard_size="1GB", **changes):
    """Has more logits than its tokenizer has ids, and random norms and biases."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 24,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.15,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | changes)
    )
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
        if "A_log" in name:  # so that a state lasts for many tokens
            torch.nn.init.uniform_(weight, -6, -1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def encode_prompts(tokenizer, texts, *, chat, earlier=()):
    """Each text as the user's turn, with any control tokens that it spells."""
    questions = [Question(text, "", "", earlier_turns=tuple(earlier)) for text in texts]
    return Renderer(tokenizer, Data(chat=chat, control_tokens=True)).prompts(questions)


def load(source, mesh=None, **settings):
    model = open_model(Model(source=str(source), **settings), make_mesh(mesh or Mesh()))
    return model, model.load_params()


def load_reference(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def logits_of(network, params, tokens):
    @jax.jit
    def forward(params, tokens):
        model = network.bind(params)
        return model.logits(model(tokens)[0])

    return forward(params, tokens)


def make_sampler(model, distribution, stop_ids=None, **changes):
    settings = {"slots": 4, "max_new_tokens": 8, "decode_steps": 3, "halvings": 0} | changes
    stop_ids = stop_ids or model.tokenizer.stop_ids
    return SlotEngine(Programs(model.network, distribution, stop_ids, Sampling(**settings)))


def opened(count, sizes=0):
    tally = Tally(count)
    tally.open(np.arange(count), sizes)
    return tally


def sample(sampler, params, prompts, group_size, *, key=None, pads=0, limit=None, room=None):
    """The padded prompts, and ungraded groups of the given size or sizes."""
    known, tally = PromptSet.of(prompts), opened(len(prompts), group_size)
    known = dataclasses.replace(known, longest=known.longest + pads)
    key = jax.random.key(0) if key is None else key
    request = Request(params, known, key, tally, room or len(prompts), limit)
    rollouts = schedule(sampler, request, lambda tally, count: tally.fill(tally.planned, count))
    return known.padded(tally.questions, len(prompts)), rollouts
