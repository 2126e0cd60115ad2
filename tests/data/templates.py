"""The models' own chat templates, as TRL ships them, over a vocabulary of bytes."""

import dataclasses
import importlib.util
from pathlib import Path

import tokenizers
import transformers

from adaroll_jax.model.tokenizer import Tokenizer

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
ENDS = {"llama3": "<|eot_id|>", "gemma3": "<end_of_turn>", "deepse": "<｜end▁of▁sentence｜>"}  # noqa: RUF001
SPECIAL = [*ENDS.values(), "<|im_end|>", "<|im_start|>", "<|start_header_id|>", "<start_of_turn>"]
SPECIAL.append("<bos>")
TAGS = ["<tool_call>", "</tool_response>"]  # Qwen's are added tokens, and yet not special


def end_of(family):
    return ENDS.get(family[:6], "<|im_end|>")


def tokenizers_for(family, merged=()):
    """Ours and transformers'. Each of `merged` is one token, as "\\n\\n" is in Qwen's."""
    ours, template = Tokenizer.of_bytes(), (TEMPLATES / f"{family}.jinja").read_text()
    ours.backend.normalizer = tokenizers.normalizers.NFKC()
    ours.backend.add_special_tokens(SPECIAL)
    ours.backend.add_tokens([*TAGS, *merged])
    stop, special = ours.backend.token_to_id(end_of(family)), {"bos_token": "<bos>"}
    # Our templates have no clock. Llama's has a date of its own, and SmolLM3's is given one.
    dated = template.replace('strftime_now("%d %b %Y")', '"26 Jul 2024"')
    dated = dated.replace('strftime_now("%d %B %Y")', '"01 July 2025"')
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=ours.backend, chat_template=dated, **special
    )
    changes = {"stop_ids": (stop,), "chat_template": template, "special_tokens": special}
    return dataclasses.replace(ours, **changes), theirs
