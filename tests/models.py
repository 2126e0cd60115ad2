"""Small models for tests."""

from typing import NamedTuple

import jax
import numpy as np
import tokenizers
import torch
import transformers

from adaroll_jax import Data, Mesh, Model, Sampling
from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.data.question import Question
from adaroll_jax.data.rendering import Renderer
from adaroll_jax.data.rollout import TokenSequence, padded
from adaroll_jax.devices.made_up import experience_of, run_jobs
from adaroll_jax.grpo.experience import Minibatch, Shapes
from adaroll_jax.model.base_model import open_model
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.sampling.engine import Job
from adaroll_jax.sampling.paged.engine import PagedEngine
from adaroll_jax.sampling.paged.programs import Programs
from adaroll_jax.sampling.paged.sizes import Sizes
from adaroll_jax.sampling.prompts import PromptShape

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


def make_programs(model, distribution, stop_ids=None, **changes):
    settings = {"slots": 4, "max_new_tokens": 8, "decode_steps": 3, "halvings": 0} | changes
    stop_ids = stop_ids or model.tokenizer.stop_ids
    return Programs(model.network, distribution, stop_ids, Sampling(**settings))


def engine_of(programs, prompt_shape, most_tokens=0, pages=None):
    """With `pages`, the memory holds only so many."""
    settings = programs.settings
    kind = type("Cramped", (Sizes,), {"most_pages": pages}) if pages else Sizes
    tokens = most_tokens or settings.max_new_tokens
    return PagedEngine(programs, kind(programs.network, prompt_shape, tokens, slots=settings.slots))


def job_of(programs, tokens, seed, **changes):
    most = programs.settings.max_new_tokens
    return Job(tokens, most, seed, programs.distribution, programs.stop_ids)._replace(**changes)


class Replies(NamedTuple):
    """N replies of the built-in engine. Their arrays are [N, T], padded to the limit."""

    sequences: list[TokenSequence]
    group_id: list[int]
    shapes: Shapes
    slot_steps: int

    def table(self, part):
        return padded([getattr(x, part) for x in self.sequences], width=self.shapes.tokens)

    tokens = property(lambda self: self.table("tokens"))
    logprobs = property(lambda self: self.table("logprobs"))
    mask = property(lambda self: self.table("mask"))
    length = property(lambda self: self.mask.sum(axis=1))

    def completion(self, index):
        return self.sequences[index].tokens.tolist()

    def minibatch(self, advantages):
        """Its loss is the mean over the replies of each one's mean over its tokens."""
        (examples,) = experience_of(self.sequences, advantages, self.shapes).minibatches
        return Minibatch.pad(examples, self.shapes)


def sample(programs, params, prompts, sizes, *, seed=(0, 0, 0), pads=0, limits=None, **options):
    """Groups of that size or sizes. `limits` is [group, number], and `options` are of the jobs."""
    shape, most = PromptShape.of(prompts), programs.settings.max_new_tokens
    shape = shape._replace(longest=shape.longest + pads)
    engine = engine_of(programs, shape, pages=options.pop("pages", None))
    jobs = []
    for group, size in enumerate(np.broadcast_to(sizes, len(prompts))):
        for number in range(size):
            limit = most if limits is None else int(limits[group, number])
            address = (*seed, group, number, 0)
            jobs.append(job_of(programs, prompts[group], address, max_tokens=limit, **options))
    sequences = run_jobs(engine, params, jobs, Stopwatch())
    shapes = Shapes(shape, len(prompts), len(jobs), most)
    return Replies(sequences, [job.seed[3] for job in jobs], shapes, engine.slot_steps)
