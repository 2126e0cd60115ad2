"""Finds a Hugging Face model's files, in a folder or on the hub."""

import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub.errors import IncompleteSnapshotError, LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.paths import user_path
from adaroll_jax.model.families import text_config

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
TOKENIZER_FILES = [
    *("token*.json", "*_tokens*.json", "*.model"),
    *("vocab.json", "merges.txt", "chat_template.*"),
]
TERMS_OF_USE = ["[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "USE_POLICY*"]
COMPANION_FILES = [*TOKENIZER_FILES, "generation_config.json", *TERMS_OF_USE]
_FILES = [
    "config.json",
    "model*.safetensors*",
    "adapter_config.json",
    "adapter_model.safetensors",
    *COMPANION_FILES,
]
# A model may have none of these. So if a cache lacked one, it would load, and be another model.
_DECISIVE_FILES = [
    *("config.json", "generation_config.json", "adapter_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
]


@dataclass(frozen=True)
class ModelFolder:
    """A local folder that holds a Hugging Face model's config, tokenizer and weights."""

    path: Path
    revision: str | None = None  # the hub's commit

    @classmethod
    def find(cls, source: str, files: list[str] = _FILES, revision: str | None = None) -> Self:
        """The folder `source`, or else the hub's model of that name, downloaded if need be."""
        path = user_path(source)
        if path.is_dir():
            return cls(path)
        if path.exists():
            raise InputError("it is a file; give the folder that holds config.json")
        if not _HUB_NAME.fullmatch(source):
            raise InputError("there is no such folder")
        # In "runs/typo" a folder was surely meant, unless the hub has supplied that name before.
        is_local = "/" in source and path.parent.is_dir()
        try:
            found = Path(_snapshot(source, files, revision, is_local))
            return cls(found, found.name)
        except Exception as error:  # the hub's errors share no base class with its HTTP client's
            if is_local:
                raise InputError(
                    f"there is no such folder in {path.parent.absolute()}. If the hub's model is "
                    "meant, fetch it with `hf download`."
                ) from None
            raise InputError(
                f"it is not a folder, and the hub did not supply it ({first_line(error)}). "
                "Check the name and the connection; a gated model needs `hf auth login`."
            ) from None

    def json(self, name: str, *, required: bool = False) -> dict[str, Any]:
        """A JSON file's contents; empty for an optional file that is not there."""
        if not (self.path / name).exists():
            if required:
                raise InputError(f"it has no {name}")
            return {}
        try:
            contents = json.loads((self.path / name).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"its {name} cannot be read: {first_line(error)}") from None
        if not isinstance(contents, dict):
            raise InputError(f"its {name} is not a JSON object")
        return contents

    def contents(self, patterns: list[str]) -> dict[str, bytes]:
        """The files that match, by name."""
        found = (x for pattern in patterns for x in self.path.glob(pattern))
        return {file.name: file.read_bytes() for file in found if file.is_file()}

    def config(self) -> dict[str, Any]:
        """That of the language model."""
        return text_config(self.json("config.json", required=True))

    def weight_files(self) -> list[Path]:
        if (self.path / "model.safetensors").exists():
            return [self.path / "model.safetensors"]
        shards = self.json("model.safetensors.index.json").get("weight_map")
        if not shards:
            raise InputError("it has no model.safetensors; no other weight format is read")
        return [self.path / name for name in sorted(set(shards.values()))]


def _snapshot(name: str, files: list[str], revision: str | None, is_local: bool) -> str:
    """Without the hub, what transformers has cached is enough, though it fetches fewer files."""
    download = partial(huggingface_hub.snapshot_download, name, revision=revision)
    try:
        return download(allow_patterns=files, local_files_only=is_local)
    except LocalEntryNotFoundError as unreached:
        decisive = list(filter_repo_objects(_DECISIVE_FILES, allow_patterns=files))
        try:
            return download(allow_patterns=decisive, local_files_only=True)
        except LocalEntryNotFoundError as lack:
            raise (lack if isinstance(lack, IncompleteSnapshotError) else unreached) from None
