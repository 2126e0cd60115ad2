"""A PEFT adapter that lies beside a model's weights, and is merged into them as they load."""

import numpy as np
import safetensors.numpy

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.model.folder import ModelFolder

_UNREAD = ("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "alora_invocation_tokens")


class StoredAdapter:
    """Plain LoRA: the weight W [out, in] becomes W + scale · B · A."""

    def __init__(self, folder: ModelFolder) -> None:
        config = folder.json("adapter_config.json", required=True)
        if config.get("peft_type") != "LORA" or any(map(config.get, _UNREAD)):
            raise InputError("its adapter is not plain LoRA: merge it with peft first")
        try:
            tensors = safetensors.numpy.load_file(folder.path / "adapter_model.safetensors")
            self._scale = config["lora_alpha"] / config["r"] ** (
                0.5 if config.get("use_rslora") else 1
            )
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise InputError(f"its adapter cannot be read: {first_line(error)}") from None
        self._factors = {k.removeprefix("base_model.model."): x for k, x in tensors.items()}

    def check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Refuses a tensor that is not one of a pair that fits a linear map of these shapes."""
        unused = set(self._factors)
        for name, shape in shapes.items():
            a, b = (self._factors.get(x) for x in _factor_names(name))
            if a is not None and b is not None and (len(b), a.shape[-1]) == shape:
                unused -= set(_factor_names(name))
        if unused:
            raise InputError(f"its adapter holds {min(unused)}, which fits none of its layers")

    def merged(self, name: str, part: np.ndarray, within: tuple[slice, ...]) -> np.ndarray:
        """`part` is the slice `within` of the weight `name`."""
        a, b = (self._factors.get(x) for x in _factor_names(name))
        if a is None or b is None:
            return part
        change = b[within[0]].astype(np.float32) @ a[:, within[1]].astype(np.float32)
        return part.astype(np.float32) + self._scale * change


def _factor_names(weight: str) -> list[str]:
    return [f"{weight.removesuffix('.weight')}.lora_{x}.weight" for x in "AB"]
