"""The model that a run starts from: its network, its tokenizer and its weights."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import jax

from adaroll_jax.base.errors import InputError, as_input_error
from adaroll_jax.base.paths import user_path
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.model.adapter import CONFIG, StoredAdapter
from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.families import read_architecture
from adaroll_jax.model.folder import ModelFolder
from adaroll_jax.model.known_shapes import KNOWN_SHAPES, TINY_ARCHITECTURE
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.settings import TEXT_VERSION, TINY, Model
from adaroll_jax.model.tokenizer import Tokenizer
from adaroll_jax.model.weights import StoredWeights, has_own_head, is_in_bfloat16

logger = logging.getLogger(__name__)


class BaseModel(NamedTuple):
    """A model that has been found and checked, and whose weights load when they are needed."""

    network: Network
    tokenizer: Tokenizer
    load_params: Callable[[], Params]  # a resumed run needs them only as the base of LoRA
    folder: ModelFolder | None = None  # None for "tiny"
    base_name: str | None = None  # by which peft finds the frozen weights; None if it cannot
    tokenizer_folder: ModelFolder | None = None  # which is an adapter's if that has a tokenizer

    def description(self) -> dict[str, Any]:
        """As JSON, all that gives the weights their meaning."""
        shape = json.loads(json.dumps(asdict(self.network.shape), default=sorted))
        return shape | {"tokenizer": self.tokenizer.fingerprint()}


def shapes_of(source: str) -> Architecture:
    """Finds a model's architecture. It reads no file other than config.json."""
    if source == TINY:
        return TINY_ARCHITECTURE
    if source in KNOWN_SHAPES and not user_path(source).exists():
        return KNOWN_SHAPES[source]
    with as_input_error(f"Model.source {source!r} cannot be loaded: "):
        folder = ModelFolder.find(source, ["config.json"])
        return read_architecture(folder.config())


def open_model(
    settings: Model,
    mesh: jax.sharding.Mesh,
    seed: int = 0,
    reuse: Reuse | None = None,
    text_version: int = TEXT_VERSION,
    revision: str | None = None,
) -> BaseModel:
    """Finds and checks `settings.source`. `seed` draws the adapters, and the weights of "tiny"."""

    def network_of(shape: Architecture, narrow: bool = False, **adapters: Any) -> Network:
        how = replace(settings, source=TINY, **adapters)  # the source makes no difference
        return (reuse or Reuse()).made(Network, shape, how, mesh, stored_in_bfloat16=narrow)

    if settings.source == TINY:
        network = network_of(TINY_ARCHITECTURE)
        tokenizer = replace(Tokenizer.of_bytes(), text_version=text_version)
        return BaseModel(network, tokenizer, partial(network.random_params, seed))
    with as_input_error(f"Model.source {settings.source!r} cannot be loaded: "):
        found = folder = ModelFolder.find(settings.source, revision=revision)
        has_adapter = text_version > 2 and (found.path / CONFIG).exists()
        adapter, name, own = StoredAdapter(found) if has_adapter else None, settings.source, {}
        if adapter and not (found.path / "config.json").exists():  # the adapter alone trains on
            name, own = str(adapter.config.get("base_model_name_or_path")), adapter.settings()
            if settings.lora_rank not in (0, own["lora_rank"]):
                raise InputError(
                    f"its adapter has the rank {own['lora_rank']}, not Model.lora_rank"
                )
            pinned = adapter.config.get("revision") or (None if found.revision else revision)
            with as_input_error(f"its base is {name!r}, and "):
                folder = ModelFolder.find(name, revision=pinned)
        is_merged = has_adapter and not own
        shape = read_architecture(folder.config())
        if shape.tied_embeddings and text_version > 1 and has_own_head(folder.weight_files()):
            logger.warning(
                "%s sets tie_word_embeddings, but stores an lm_head.weight that differs from its "
                "embedding. The two are kept apart, as in transformers.",
                settings.source,
            )
            shape = replace(shape, tied_embeddings=False)
        # A run of version 1 stored its base, in float32.
        is_narrow = is_in_bfloat16(folder.weight_files()) and not is_merged and text_version > 1
        network = network_of(shape, is_narrow, **own)
        texts = found if (found.path / "tokenizer.json").exists() else folder
        tokenizer = Tokenizer.from_folder(texts, text_version, folder)
        if tokenizer.ids_in_use > network.shape.vocab_size:
            raise InputError(
                f"its tokenizer has {tokenizer.vocab_size} tokens, "
                f"and its weights only {network.shape.vocab_size}"
            )
        weights = StoredWeights(folder.weight_files(), network, adapter, merging=is_merged)
        base_name = None if is_merged else name if folder.revision else str(folder.path.absolute())
        folder = replace(folder, revision=found.revision or folder.revision)
        return BaseModel(network, tokenizer, partial(weights.load, seed), folder, base_name, texts)
