import functools

import pytest

from tests.data.templates import tokenizers_for
from tests.models import write_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Gives a random model with a family's template, over bytes and the one token "ab"."""

    @functools.cache
    def written(family="qwen2_5"):
        ours, theirs = tokenizers_for(family, merged=["ab"])
        sizes = {"vocab_size": 272, "bos_token_id": None, "eos_token_id": ours.stop_ids[0]}
        folder = write_model(tmp_path_factory.mktemp(family), **sizes)
        theirs.save_pretrained(folder)
        return folder

    return written
