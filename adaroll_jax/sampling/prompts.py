"""Prompts as the model takes them. Each is computed once, and so is a start that all share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from adaroll_jax.model.attention import Context
from adaroll_jax.model.memory import Memory
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import KEY_VALUE_AXES, constrain

SHORTEST_SHARED = 8  # tokens; fewer do not repay a pass of their own
SMALLEST_STEP = 32  # between buckets


def bucket(length: int, limit: int, per_doubling: int = 4) -> int:
    """The first of 32, 64, 96, 128, 160, 192, 224, 256, 320, … that holds `length`, or `limit`.

    With sizes from this short ladder, little padding is computed and few shapes are compiled.
    """
    below = 2 ** (max(length - 1, 1).bit_length() - 1)
    step = max(below // per_doubling, SMALLEST_STEP)
    return min(math.ceil(max(length, 1) / step) * step, limit)


def prompt_bucket(length: int, limit: int, coarse: bool) -> int:
    """An accelerator compiles slowly and pads cheaply, so its `coarse` ladder has two sizes."""
    if not coarse:
        return bucket(length, limit)
    short = bucket(limit // 4, limit, per_doubling=1)
    return short if length <= short else limit


def prompts_at_once(prompts: int, width: int, tokens: int, devices: int) -> int:
    """How many prompts of `width` make about `tokens` tokens, with a row for each device."""
    wanted = 2 ** (math.ceil(tokens / width) - 1).bit_length()
    return math.ceil(min(wanted, prompts) / devices) * devices


def pad_rows(rows: Sequence[Sequence[int]], height: int, width: int) -> tuple[np.ndarray, ...]:
    """Rows of ids as one right-padded array [height, width], and their lengths [height]."""
    ids, lengths = np.zeros((height, width), np.int32), np.zeros(height, np.int32)
    for number, row in enumerate(rows):
        ids[number, : len(row)], lengths[number] = row, len(row)
    return ids, lengths


class Prompts(NamedTuple):
    """A prompt's last token is kept apart, to be each of its rollouts' first input.

    So every logit comes from a rollout's own row, and the layers' memory is all that is shared.
    """

    prefix: np.ndarray  # [B, P], the tokens between the shared ones and the last
    prefix_length: np.ndarray  # [B]
    last_token: np.ndarray  # [B]
    shared: np.ndarray  # [H], the tokens that every prompt starts with; H may be 0

    @classmethod
    def pad(
        cls, prompts: Sequence[Sequence[int]], batch_size: int, longest: int, shared: int = 0
    ) -> Self:
        """In the shapes that fit any `batch_size` prompts of up to `longest` tokens."""
        width = max(longest - 1 - shared, 1)
        prefix, lengths = pad_rows([ids[shared:-1] for ids in prompts], batch_size, width)
        last, _ = pad_rows([ids[-1:] for ids in prompts], batch_size, 1)
        return cls(prefix, lengths, last[:, 0], np.array(prompts[0][:shared], np.int32))

    @property
    def context_length(self) -> np.ndarray:
        """[B]: the positions before a rollout's first input."""
        return len(self.shared) + self.prefix_length

    def width(self, coarse: bool = False) -> int:
        """The bucket that holds the longest prefix."""
        return prompt_bucket(int(self.prefix_length.max()), self.prefix.shape[1], coarse)

    def take(self, indices: np.ndarray, height: int, coarse: bool = False) -> Self:
        """Those prompts, repeated up to `height` rows, and no wider than they need."""
        prefix, length, last = (x[np.resize(indices, height)] for x in self[:3])
        taken = type(self)(prefix, length, last, self.shared)
        return taken._replace(prefix=prefix[:, : taken.width(coarse)])


@dataclass(frozen=True)
class PromptSet:
    """The prompts that a step may open, by question."""

    ids: Sequence[Sequence[int]]
    longest: int
    shared: int = 0  # how many tokens they all start with

    @classmethod
    def of(cls, ids: list[list[int]]) -> Self:
        first, last, most = min(ids), max(ids), min(map(len, ids)) - 1  # the rest sort between
        shared = next((at for at in range(most) if first[at] != last[at]), most)
        return cls(ids, max(map(len, ids)), shared if shared >= SHORTEST_SHARED else 0)

    def prefix_width(self, tokens: int) -> int:
        """`Prompts.width` for prompts of at most so many tokens."""
        return bucket(tokens - 1 - self.shared, max(self.longest - 1 - self.shared, 1))

    def padded(self, questions: np.ndarray, height: int) -> Prompts:
        return Prompts.pad([self.ids[i] for i in questions], height, self.longest, self.shared)


def prefill_shared(
    network: Network, params: Params, shared: np.ndarray, accumulator: Params | None = None
) -> tuple[Memory, Params | None]:
    """The memory of the shared tokens [H], as one row; and the accumulator."""
    done = network.bind(params)(jnp.asarray(shared)[None], accumulator=accumulator)
    return constrain(network.mesh, done.memory, KEY_VALUE_AXES), done.accumulator


def prefill(
    network: Network,
    params: Params,
    prompts: Prompts,
    shared: Memory | None = None,
    accumulator: Params | None = None,
) -> tuple[Memory, Params | None]:
    """The memory of all but the last token, a row for each prompt; and the accumulator.

    `shared` comes from `prefill_shared`, and is None if the prompts share nothing.
    """
    assert (shared is None) == (len(prompts.shared) == 0)
    prefix, first = (
        constrain(network.mesh, prompts.prefix, ["rows"]),
        jnp.zeros_like(prompts.last_token),
    )
    before = shared and Context(shared, first + len(prompts.shared), first)
    done = network.bind(params)(
        prefix, before, None, accumulator, jnp.asarray(prompts.prefix_length)
    )
    memory = done.memory.after(shared) if shared else done.memory
    return constrain(network.mesh, memory, KEY_VALUE_AXES), done.accumulator
