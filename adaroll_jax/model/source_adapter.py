"""What a model takes from the PEFT folder that `Model.source` names, apart from its weights."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from adaroll_jax.model.folder import COMPANION_FILES, TERMS_OF_USE, TOKENIZER_FILES, ModelFolder
from adaroll_jax.model.tokenizer import Tokenizer

_TOKENIZER_CONFIG = "tokenizer_config.json"


class SourceAdapter(NamedTuple):
    """A run keeps this, and so no longer reads the folder."""

    source: str  # `Model.source`
    base: str  # a hub name, or an absolute path
    revision: str | None  # the base's commit on the hub
    settings: dict[str, Any]  # the rank, the scale and the targets, as settings of `Model`
    prefixes: list[str]  # of its layers' names, which say what class of model it fits
    companions: dict[str, bytes]  # the tokenizer's files and the like, by name

    def tokenizer(self, text_version: int, base: ModelFolder) -> Tokenizer:
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in self.companions.items():
                Path(scratch, name).write_bytes(content)
            return Tokenizer.from_folder(ModelFolder(Path(scratch)), text_version, base)


def companions_of(adapter: ModelFolder, base: ModelFolder) -> dict[str, bytes]:
    """An adapter's tokenizer replaces its base's. Without a vocabulary, it amends the base's."""
    files, own = base.contents(COMPANION_FILES), adapter.contents(TOKENIZER_FILES + TERMS_OF_USE)
    own |= adapter.contents(["generation_config.json"])
    replaced = []
    if adapter.contents(["tokenizer.json", "*.model"]):
        replaced = TOKENIZER_FILES
    elif config := adapter.json(_TOKENIZER_CONFIG):
        own[_TOKENIZER_CONFIG] = json.dumps(base.json(_TOKENIZER_CONFIG) | config).encode()
        if config.get("chat_template"):  # transformers would prefer the base's file to it
            replaced = ["chat_template.*"]
    return {name: files[name] for name in files.keys() - base.contents(replaced).keys()} | own
