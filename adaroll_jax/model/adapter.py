"""Reads and checks a LoRA adapter in PEFT's format."""

import math
from typing import Any

import numpy as np
import safetensors.numpy

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.model.folder import ModelFolder
from adaroll_jax.model.settings import LORA_TARGETS
from adaroll_jax.model.tensors import TEXT_PREFIXES, of_text_model

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# Each changes what the model computes.
_LACKED = (
    *("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "alora_invocation_tokens"),
    *("modules_to_save", "trainable_token_indices", "layer_replication", "target_parameters"),
    *("lora_bias", "use_qalora", "arrow_config", "use_bdlora", "kasa_config"),
)
_PLAIN: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": [None, "none"],
    # The other ways to initialise also edit the base.
    "init_lora_weights": [None, True, False, "gaussian", "eva", "orthogonal"],
}


class StoredAdapter:
    """Plain LoRA: the weight W [out, in] becomes W + scale · B · A."""

    def __init__(self, folder: ModelFolder, *, may_be_empty: bool = False) -> None:
        self.config = config = folder.json(CONFIG, required=True)
        lacked = [name for name, plain in _PLAIN.items() if config.get(name) not in plain]
        for name in [*lacked, *filter(config.get, _LACKED)]:
            raise InputError(
                f"its adapter has {name} = {config.get(name)!r:.60}, and only plain LoRA loads: "
                "merge it with peft first"
            )
        for name, kinds in (("r", [int]), ("lora_alpha", [int, float])):
            if type(value := config.get(name)) not in kinds or not 0 < config[name] < math.inf:
                raise InputError(
                    f"its {CONFIG} has {name} = {value!r:.60}: give it the positive number that "
                    "the adapter was trained with"
                )
        self._scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
        tensors = _read_tensors(folder)
        self._factors = of_text_model(tensors)
        self.prefixes = [
            p for p in TEXT_PREFIXES if any(x.startswith(f"{p}layers.") for x in tensors)
        ]
        for name in self._factors:
            if name.startswith(("model.embed_tokens.", "lm_head.")) and ".lora_" not in name:
                raise InputError(
                    f"its adapter holds {name}, so its embeddings were resized or trained, and "
                    "only adapters of the layers load: merge it with peft first"
                )
        if not self._factors and not may_be_empty:
            raise InputError(f"its {WEIGHTS} holds no tensor of the language model: save it again")

    def base(self) -> str:
        name = self.config.get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            raise InputError(f"its {CONFIG} names no base: set base_model_name_or_path there")
        return name

    def settings(self) -> dict[str, Any]:
        """Those of `Model` under which it trains on."""
        targets = [x for x in LORA_TARGETS if any(f".{x}." in name for name in self._factors)]
        rank = self.config["r"]
        return {"lora_rank": rank, "lora_alpha": self._scale * rank, "lora_targets": targets}

    def factor(self, weight: str, which: int, shape: tuple[int, ...]) -> np.ndarray:
        """A or B in our layout. Where a layer has none both are 0, so neither has a gradient."""
        stored = self._factors.get(factor_names(weight)[which])
        return np.zeros(shape, np.float32) if stored is None else stored.T.astype(np.float32)

    def check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Refuses a tensor that is not one of a pair that fits a linear map of these shapes."""
        unused, rank = set(self._factors), self.config["r"]
        for name, shape in shapes.items():
            a, b = (self._factors.get(x) for x in factor_names(name))
            if (
                name.split(".")[-2] in LORA_TARGETS
                and a is not None
                and b is not None
                and (*b.shape, *a.shape) == (shape[0], rank, rank, shape[1])
            ):
                unused -= set(factor_names(name))
        if unused:
            raise InputError(f"its adapter holds {min(unused)}, which fits none of its layers")

    def merged(self, name: str, part: np.ndarray, within: tuple[slice, ...]) -> np.ndarray:
        """`part` is the slice `within` of the weight `name`."""
        a, b = (self._factors.get(x) for x in factor_names(name))
        if a is None or b is None:
            return part
        change = b[within[0]].astype(np.float32) @ a[:, within[1]].astype(np.float32)
        return part.astype(np.float32) + self._scale * change


def _read_tensors(folder: ModelFolder) -> dict[str, np.ndarray]:
    if not (folder.path / WEIGHTS).exists():
        raise InputError(f"it has no {WEIGHTS}; no other weight format is read")
    try:
        tensors = safetensors.numpy.load_file(folder.path / WEIGHTS)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"its {WEIGHTS} cannot be read: {first_line(error)}") from None
    return {name.removeprefix(PREFIX): x for name, x in tensors.items()}


def factor_names(weight: str) -> list[str]:
    return [f"{weight.removesuffix('.weight')}.lora_{x}.weight" for x in "AB"]
