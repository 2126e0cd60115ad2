"""A model's stored tensors, under one set of names however transformers saved them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors

from adaroll_jax.base.errors import InputError, first_line

T = TypeVar("T")
TEXT_PREFIXES = ("model.", "model.language_model.")  # alone, and in a model that also reads images
_NOT_OF_TEXT = ("model.visual.", "mtp.")  # Qwen3.5's model of images, and its head for drafts
_FUSED = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}


def open_tensors(files: list[Path]) -> dict[str, Any]:
    """Each tensor's reader, by its name in a model of text alone whose experts are apart."""
    readers: dict[str, Any] = {}
    for file in files:
        try:
            stored = safetensors.safe_open(file, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"{file.name} cannot be read: {first_line(error)}") from None
        for name in stored.keys():  # noqa: SIM118
            readers |= _unfused(name, stored.get_slice(name))
    return of_text_model(readers)


def of_text_model(tensors: Mapping[str, T]) -> dict[str, T]:
    """A model that also reads images holds the language model one level down."""
    renamed = {re.sub(r"^model\.(language_model\.)+", "model.", k): x for k, x in tensors.items()}
    return {name: x for name, x in renamed.items() if not name.startswith(_NOT_OF_TEXT)}


@dataclass(frozen=True)
class _ExpertReader:
    """Reads some `rows` of one expert's matrix, as if they were a tensor of their own."""

    fused: Any
    expert: int
    rows: range

    def get_dtype(self) -> str:
        return self.fused.get_dtype()

    def get_shape(self) -> list[int]:
        return [len(self.rows), self.fused.get_shape()[2]]

    def __getitem__(self, within: tuple[slice, ...]) -> np.ndarray:
        rows = self.rows[within[0]]
        return self.fused[self.expert, rows.start : rows.stop, within[1]]


def _unfused(name: str, reader: Any) -> dict[str, Any]:
    """A fused tensor is [experts, out, in], and the gate's rows come before those of `up_proj`."""
    layer, _, kind = name.partition(".experts.")
    if kind not in _FUSED or len(reader.get_shape()) != 3:
        return {name: reader}
    experts, outputs, _ = reader.get_shape()
    size = outputs // len(_FUSED[kind])
    return {
        f"{layer}.experts.{expert}.{part}.weight": _ExpertReader(
            reader, expert, range(number * size, (number + 1) * size)
        )
        for expert in range(experts)
        for number, part in enumerate(_FUSED[kind])
    }
