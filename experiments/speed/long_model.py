"""A small random model whose replies are long, and vary tenfold.

Its 512 tokens are about equally likely, and one of them ends a reply. So the lengths are geometric,
with a mean near 500: a tenth are under 55 tokens, and a tenth over 1,150.
"""

from collections.abc import Iterable
from pathlib import Path

import tokenizers
import torch
import transformers

VOCABULARY, END = 512, "<end>"
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


def write(folder: Path, texts: Iterable[str]) -> None:
    """Its tokenizer is trained on `texts`."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(texts, VOCABULARY, special_tokens=[END], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        eos_token=END,
        pad_token=END,
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=65_536,
        initializer_range=0.005,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
