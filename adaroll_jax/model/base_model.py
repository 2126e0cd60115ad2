"""The model that a run starts from: its network, its tokenizer and its weights."""

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np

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
from adaroll_jax.model.source_adapter import SourceAdapter, companions_of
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
    source_adapter: SourceAdapter | None = None  # if the model began as a PEFT folder

    def stopping_also_at(self, ids: Iterable[int]) -> Self:
        """A student may learn to end its replies with any of its teacher's stop tokens."""
        own = self.tokenizer
        if not (new := [x for x in ids if x not in own.stop_ids]):
            return self
        stops, taught = (*own.stop_ids, *new), (*own.taught_stops, *new)
        return self._replace(tokenizer=replace(own, stop_ids=stops, taught_stops=taught))

    def description(self) -> dict[str, Any]:
        """As JSON, all that gives the weights their meaning."""
        shape = json.loads(json.dumps(asdict(self.network.shape), default=sorted))
        return shape | {"tokenizer": self.tokenizer.fingerprint()}


def shapes_of(source: str, setting: str = "Model.source") -> Architecture:
    """Finds a model's architecture. It reads no weights."""
    if source == TINY:
        return TINY_ARCHITECTURE
    if source in KNOWN_SHAPES and not user_path(source).exists():
        return KNOWN_SHAPES[source]
    with as_input_error(f"{setting} {source!r} cannot be loaded: "):
        folder = ModelFolder.find(source, ["config.json", CONFIG])
        base = folder.json(CONFIG).get("base_model_name_or_path")
        if base and not (folder.path / "config.json").exists():
            folder = ModelFolder.find(base, ["config.json"])
        return read_architecture(folder.config())


def open_model(
    settings: Model,
    mesh: jax.sharding.Mesh,
    seed: int = 0,
    reuse: Reuse | None = None,
    text_version: int = TEXT_VERSION,
    revision: str | None = None,
    kept: SourceAdapter | None = None,
    *,
    is_frozen: bool = False,
) -> BaseModel:
    """Finds and checks `settings.source`. `seed` draws the adapters, and the weights of "tiny".

    What a run has `kept` stands in for a PEFT folder, and its checkpoints hold the adapters.
    """

    def network_of(shape: Architecture, narrow: bool = False, **adapters: Any) -> Network:
        how = replace(settings, source=TINY, **adapters)  # the source makes no difference
        held = {"stored_in_bfloat16": narrow, "is_frozen": is_frozen}
        return (reuse or Reuse()).made(Network, shape, how, mesh, **held)

    if settings.source == TINY:
        network = network_of(TINY_ARCHITECTURE)
        tokenizer = replace(Tokenizer.of_bytes(), text_version=text_version)
        return BaseModel(network, tokenizer, partial(network.random_params, seed))
    with as_input_error(f"Model.source {settings.source!r} cannot be loaded: "):
        folder, stored, adapter = _find(settings.source, text_version, revision, kept)
        own, is_merged = adapter.settings if adapter else {}, bool(stored and not adapter)
        if own and settings.lora_rank not in (0, own["lora_rank"]):
            raise InputError(f"its adapter has the rank {own['lora_rank']}, not Model.lora_rank")
        is_new = not kept and text_version == TEXT_VERSION
        for setting in ("lora_alpha", "lora_targets") if own and is_new else ():
            given, its = getattr(settings, setting), own[setting]
            if given != getattr(Model(), setting) and set(np.ravel(given)) != set(np.ravel(its)):
                raise InputError(f"its adapter has {setting} = {its!r}: leave Model.{setting} out")
        with as_input_error(_of_base(adapter.base) if adapter and stored else ""):
            shape = _stored_shape(folder, settings.source, text_version)
            files = folder.weight_files()
            # A run of version 1 stored its base, in float32.
            is_narrow = is_in_bfloat16(files) and not is_merged and text_version > 1
            network = network_of(shape, is_narrow, **own)
            weights = StoredWeights(files, network, stored, merging=is_merged)
        if adapter:
            tokenizer = adapter.tokenizer(text_version, folder)
        else:
            tokenizer = Tokenizer.from_folder(folder, text_version)
        if tokenizer.ids_in_use > shape.vocab_size:
            raise InputError(
                f"its tokenizer has {tokenizer.vocab_size} tokens, and its weights only "
                f"{shape.vocab_size}: save the whole model, with its embeddings resized"
            )
        name = adapter.base if adapter else None if is_merged else _name(settings.source, folder)
        return BaseModel(network, tokenizer, partial(weights.load, seed), folder, name, adapter)


def _find(
    source: str, text_version: int, revision: str | None, kept: SourceAdapter | None
) -> tuple[ModelFolder, StoredAdapter | None, SourceAdapter | None]:
    """The whole model's folder, an adapter's weights, and the rest of an adapter that trains on."""
    if kept and kept.source == source:
        with as_input_error(f"its base is {kept.base!r} (set Model.source if it has moved), and "):
            return ModelFolder.find(kept.base, revision=kept.revision), None, kept
    name, is_earlier = source, text_version < 4
    found = base = ModelFolder.find(source, revision=revision)
    has_adapter = text_version > 2 and (found.path / CONFIG).exists()
    stored = StoredAdapter(found, may_be_empty=is_earlier) if has_adapter else None
    if stored and not (found.path / "config.json").exists():
        name = stored.base()
        pinned = stored.config.get("revision") or (None if found.revision else revision)
        with as_input_error(_of_base(name)):
            base = ModelFolder.find(name, revision=pinned)
    name = _name(name, base)
    if kept:  # the base, or the adapter's folder, has moved
        return base, None, kept._replace(source=source, base=name, revision=base.revision)
    if not stored or base is found:
        return base, stored, None
    # Earlier releases read nothing of an adapter's tokenizer unless it had this file.
    texts = base if is_earlier and not (found.path / "tokenizer.json").exists() else found
    own = (stored.settings(), stored.prefixes, companions_of(texts, base))
    return base, stored, SourceAdapter(source, name, base.revision, *own)


def _of_base(name: str) -> str:
    return f"its base is {name!r} (base_model_name_or_path in {CONFIG}), and "


def _name(source: str, folder: ModelFolder) -> str:
    """One that finds the folder from any working directory."""
    return source if folder.revision else str(folder.path.absolute())


def _stored_shape(folder: ModelFolder, source: str, text_version: int) -> Architecture:
    shape = read_architecture(folder.config())
    if not (shape.tied_embeddings and text_version > 1 and has_own_head(folder.weight_files())):
        return shape
    logger.warning(
        "%s sets tie_word_embeddings, but stores an lm_head.weight that differs from its "
        "embedding. The two are kept apart, as in transformers.",
        source,
    )
    return replace(shape, tied_embeddings=False)
