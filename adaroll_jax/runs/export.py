"""Writes a run's model as a folder that `transformers` loads."""

import json
import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from huggingface_hub import split_state_dict_into_shards_factory

from adaroll_jax.base.errors import InputError, check_name, first_line
from adaroll_jax.base.paths import naming, plainly_named, user_path
from adaroll_jax.model.adapter import CONFIG, PREFIX, WEIGHTS
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.families import reads_images
from adaroll_jax.model.folder import COMPANION_FILES
from adaroll_jax.model.known_shapes import TINY_CONFIG
from adaroll_jax.model.network import Params
from adaroll_jax.model.tensors import TEXT_PREFIXES
from adaroll_jax.model.weights import hugging_face_tensors, peft_tensors, stored_shapes
from adaroll_jax.runs.stored_model import StepChoice, find_run, open_stored, stored_config

SHARD_BYTES = 5 * 10**9


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    step: StepChoice = None,
    dtype: str = "float32",
    base: str | None = None,
    adapter: bool = False,
) -> None:
    """Writes the folder `out`, whole or not at all. LoRA's adapters are merged into the weights.

    Args:
        run: a run's folder.
        out: a folder that does not exist, or is empty.
        step: the checkpoint, or "best"; by default the latest.
        dtype: or "bfloat16", which halves the files and rounds small updates away.
        base: where `Model.source`, or its adapter's base, is now, if it has moved.
        adapter: writes the adapters alone, as a folder that `peft` loads.
    """
    target, folder = _checked(out, dtype), find_run(run)
    if folder is None:
        raise InputError(f"{os.fspath(run)!r} is not a run's folder: it has no run.json")
    config = stored_config(os.fspath(run))
    if base is not None:
        config = config.replace({"Model.source": base})
    write_model(open_stored(config, folder, step), target, dtype, adapter)


def write_model(
    model: BaseModel, out: str | os.PathLike[str], dtype: str, adapter: bool = False
) -> None:
    target = _checked(out, dtype)
    if adapter and not model.network.lora:
        raise InputError("the model has no adapter to export, since its Model.lora_rank is 0")
    if adapter and not model.base_name:
        raise InputError("peft could not load this adapter's base: export the whole model")
    params = model.load_params()
    # A folder that exists is filled and not replaced: it may be a mount point, or private.
    place = target if target.exists() else target.parent
    with naming(target):
        place.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=place, prefix=".export-") as scratch:
            (draft := Path(scratch, "model")).mkdir()
            with plainly_named(draft) as plain:
                (_write_adapter if adapter else _write_whole)(plain, model, params, dtype)
            if place != target:
                draft.replace(target)
                return
            # Without config.json, which goes last, the folder is no model.
            for file in sorted(draft.iterdir(), key=lambda x: x.name in ("config.json", CONFIG)):
                file.rename(target / file.name)


def _checked(out: str | os.PathLike[str], dtype: str) -> Path:
    check_name("dtype", dtype, ["float32", "bfloat16"])
    if "://" in os.fspath(out):
        raise InputError(f"the model is written to a local folder, not to {os.fspath(out)!r}")
    target = user_path(out).resolve()
    if target.exists() and (
        not target.is_dir() or any(x.name != "lost+found" for x in target.iterdir())
    ):
        raise InputError(f"{os.fspath(out)!r} already holds something: choose a new folder")
    if target.parent.name == "checkpoints" and find_run(target.parent.parent):
        raise InputError(
            f"{os.fspath(out)!r} would be taken for a checkpoint: choose another folder"
        )
    return target


def _write_whole(folder: Path, model: BaseModel, params: Params, dtype: str) -> None:
    """Keeps a shard in memory only until it is complete."""
    _write_description(folder, model, dtype)
    split = split_state_dict_into_shards_factory(
        stored_shapes(model.network),
        get_storage_size=lambda shape: math.prod(shape) * jnp.dtype(dtype).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    held: dict[str, dict[str, np.ndarray]] = {file: {} for file in split.filename_to_tensors}
    for name, tensor in hugging_face_tensors(model.network, params):
        file = split.tensor_to_filename[name]
        held[file][name] = tensor.astype(jnp.dtype(dtype), order="C")
        if len(held[file]) == len(split.filename_to_tensors[file]):
            _write_file(folder / file, held.pop(file), folder / "config.json")
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_adapter(folder: Path, model: BaseModel, params: Params, dtype: str) -> None:
    assert model.network.lora
    assert model.folder
    assert model.base_name
    # transformers loads some bases with their model of images or without, and peft looks for other
    # names in each case. A new adapter gets both, and one that came from peft keeps its own.
    usual = TEXT_PREFIXES if reads_images(model.folder.json("config.json")) else TEXT_PREFIXES[:1]
    own = model.source_adapter and model.source_adapter.prefixes
    tensors = peft_tensors(model.network, params, own or usual)
    modules = sorted({name.removeprefix(PREFIX).rpartition(".lora_")[0] for name in tensors})
    _copy_companions(folder, model)
    _write_stop_tokens(folder, model)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.base_name,
        "revision": model.folder.revision,
        "r": model.network.lora.rank,
        "lora_alpha": model.network.lora.alpha,
        "target_modules": modules,
    }
    _write_json(folder / CONFIG, config)
    converted = {name: x.astype(jnp.dtype(dtype), order="C") for name, x in tensors.items()}
    _write_file(folder / WEIGHTS, converted, folder / CONFIG)


def _copy_companions(folder: Path, model: BaseModel) -> None:
    assert model.folder
    adapter = model.source_adapter
    files = adapter.companions if adapter else model.folder.contents(COMPANION_FILES)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _write_stop_tokens(folder: Path, model: BaseModel) -> None:
    """transformers stops only at those that are listed, and the model may end its turn at any."""
    assert model.folder
    generation, stops = model.folder.json("generation_config.json"), model.tokenizer.stop_ids
    if set(stops) - set(np.ravel((generation or model.folder.config()).get("eos_token_id", []))):
        _write_json(folder / "generation_config.json", generation | {"eos_token_id": stops})


def _write_file(path: Path, tensors: dict[str, np.ndarray], mode_of: Path) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    except safetensors.SafetensorError as error:  # which is how it reports a full disk
        raise OSError(first_line(error)) from error
    shutil.copymode(mode_of, path)  # safetensors writes for the owner alone


def _write_description(folder: Path, model: BaseModel, dtype: str) -> None:
    if model.folder:
        config = model.folder.config()
        _copy_companions(folder, model)
        config["tie_word_embeddings"] = model.network.shape.tied_embeddings
        _write_stop_tokens(folder, model)
    else:
        backend, (end,) = model.tokenizer.backend, model.tokenizer.stop_ids
        config = TINY_CONFIG | {"bos_token_id": None, "eos_token_id": end}
        (folder / "tokenizer.json").write_text(backend.to_str(pretty=True), "utf-8")
        described = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": backend.id_to_token(end),
        }
        _write_json(folder / "tokenizer_config.json", described)
    _write_json(folder / "config.json", config | {"dtype": dtype, "torch_dtype": dtype})


def _write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n", "utf-8")
