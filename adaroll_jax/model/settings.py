"""Which model is trained, in what precision, and on what devices."""

from dataclasses import dataclass

from adaroll_jax.checks import Settings

TINY = "tiny"


@dataclass(frozen=True, kw_only=True)
class Model(Settings):
    source: str = TINY  # a hub name, a folder, or "tiny": small, random and built in
    dtype: str = "auto"  # of the arithmetic; "auto": float32 on a CPU, bfloat16 elsewhere
    remat: bool = True  # recompute each layer in the backward pass, to save memory
    attention: str = "auto"  # for prompts and the update; "auto": a TPU's kernel, or else "plain"
    lora_rank: int = 0  # above 0, only adapters of this rank on each linear layer are trained
    lora_alpha: float = 32.0  # an adapter's product is scaled by alpha / rank

    def check(self) -> None:
        self.require("source", bool(self.source.strip()), "a hub name, a folder or 'tiny'")
        self.require_one_of("dtype", ["auto", "float32", "bfloat16"])
        self.require_one_of("attention", ["auto", "plain", "cudnn"])
        self.require("lora_rank", 0 <= self.lora_rank <= 1024, "from 0 to 1024")
        self.require("lora_alpha", self.lora_alpha > 0, "above 0")


@dataclass(frozen=True, kw_only=True)
class Mesh(Settings):
    data: int = 1  # copies of the weights
    fsdp: int | None = None  # pieces of each copy; None: as many as the devices allow
    tensor: int = 1  # devices that share each row's arithmetic

    def check(self) -> None:
        self.require_at_least(1, "data", "fsdp", "tensor")
