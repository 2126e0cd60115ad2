"""Which model is trained, in what precision, and on what devices."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from adaroll_jax.base.errors import check_name
from adaroll_jax.base.settings import AS_TUPLE, Name, Settings

TINY = "tiny"
# The rules by which a model is loaded, text becomes tokens, and tokens text. A stored run and its
# branches keep those that it began with. Version 1 ran on past the end of a turn, and ignored a
# tied model's stored head. Version 2 ignored an adapter beside the weights. Version 3 gave SmolLM3
# the plain format for tools, made a turn of each result in a prompt, and ignored the template of an
# adapter with no tokenizer.json, and an adapter's own stop tokens.
TEXT_VERSION = 4
LORA_TARGETS = {  # a layer's linear maps, by PEFT's names
    **{"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "output"},
    **{"gate_proj": "gate", "up_proj": "up", "down_proj": "down"},
    **{"in_proj_qkv": "delta_input", "in_proj_z": "delta_gate", "out_proj": "delta_output"},
    **{"in_proj_b": "delta_rate", "in_proj_a": "delta_decay"},
}
_PEFTS_ALL = AfterValidator(lambda targets: () if targets == ("all-linear",) else targets)


@dataclass(frozen=True, kw_only=True)
class Model(Settings):
    """Which model is trained, and how it is computed."""

    source: Name = TINY  # a hub name, a folder, or "tiny": small, random and built in
    dtype: str = "auto"  # of the arithmetic; "auto": float32 on a CPU, bfloat16 elsewhere
    remat: bool = True  # recompute each layer in the backward pass, to save memory
    attention: str = "auto"  # "auto": fused kernels where they fit; or "plain", or "cudnn"
    # The devices that share one copy of the weights in decoding. None: the fewest that hold it.
    decode_tensor: PositiveInt | None = None
    deterministic: bool = True  # on a GPU, forgo the kernels whose results vary from run to run
    lora_rank: Annotated[int, Field(ge=0, le=1024)] = 0  # above 0, only adapters are trained
    lora_alpha: PositiveFloat = 32.0  # an adapter's product is scaled by alpha / rank
    # PEFT's names of linear maps. () and "all-linear" are all of them.
    lora_targets: Annotated[tuple[str, ...], AS_TUPLE, _PEFTS_ALL] = ()

    def check(self) -> None:
        self.require_one_of("dtype", ["auto", "float32", "bfloat16"])
        self.require_one_of("attention", ["auto", "plain", "cudnn"])
        for target in self.lora_targets:
            check_name("each of Model.lora_targets", target, LORA_TARGETS)


@dataclass(frozen=True, kw_only=True)
class Mesh(Settings):
    """How the devices divide the weights and the work."""

    sampling: NonNegativeInt = 0  # devices that only sample, and the rest learn; 0: all do both
    data: PositiveInt = 1  # copies of the weights
    fsdp: PositiveInt | None = None  # pieces of each copy; None: as many as the devices allow
    tensor: PositiveInt = 1  # devices that share each row's arithmetic
