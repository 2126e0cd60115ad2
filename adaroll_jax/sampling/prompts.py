"""Prompts as the model takes them. Each is computed once, and so is a start that all share."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from adaroll_jax.data.rollout import padded
from adaroll_jax.model.attention import Context
from adaroll_jax.model.kv_cache import KVCache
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


def round_up(size: int) -> int:
    """To a power of two, for a size that has no limit."""
    return 2 ** (size - 1).bit_length()


def prompt_bucket(length: int, limit: int, coarse: bool) -> int:
    """An accelerator compiles slowly and pads cheaply, so its `coarse` ladder has two sizes."""
    if not coarse:
        return bucket(length, limit)
    short = bucket(limit // 4, limit, per_doubling=1)
    return short if length <= short else limit


def prompts_at_once(prompts: int, width: int, tokens: int, devices: int) -> int:
    """How many prompts of `width` make about `tokens` tokens, with a row for each device."""
    wanted = round_up(math.ceil(tokens / width))
    return math.ceil(min(wanted, prompts) / devices) * devices


class Prompts(NamedTuple):
    """A prompt's last token is kept apart, to be each of its rollouts' first input.

    So every logit comes from a rollout's own row, and the layers' cache is all that is shared.
    """

    prefix: np.ndarray  # [B, P], the tokens between the shared ones and the last
    prefix_length: np.ndarray  # [B]
    last_token: np.ndarray  # [B]
    shared: np.ndarray  # [H], the tokens that every prompt starts with; H may be 0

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


class PromptShape(NamedTuple):
    """What all the prompts of a run have in common, from which its programs take their shapes."""

    longest: int
    shared: tuple[int, ...] = ()  # the tokens that they all start with

    @classmethod
    def of(cls, prompts: Sequence[list[int]]) -> Self:
        first, last = min(prompts), max(prompts)  # the rest sort between these
        most = min(map(len, prompts)) - 1
        shared = next((at for at in range(most) if first[at] != last[at]), most)
        return cls(max(map(len, prompts)), tuple(first[:shared]) * (shared >= SHORTEST_SHARED))

    def holding(self, prompts: Sequence[tuple[int, ...]]) -> Self:
        """This shape, or a looser one if a rollout's rewritten context does not fit it."""
        longest, count = max(map(len, prompts), default=0), len(self.shared)
        shared = self.shared * all(x[:-1][:count] == self.shared for x in prompts)
        return type(self)(self.longest if longest <= self.longest else round_up(longest), shared)

    def padded(self, prompts: Sequence[Sequence[int]], height: int) -> Prompts:
        prefixes = [ids[len(self.shared) : -1] for ids in prompts]
        prefix = padded(prefixes, height, max(self.longest - 1 - len(self.shared), 1), np.int32)
        ends = [(len(x), ids[-1]) for x, ids in zip(prefixes, prompts, strict=True)]
        lengths, last = padded(ends, height, 2, np.int32).T
        return Prompts(prefix, lengths, last, np.array(self.shared, np.int32))


def prefill_shared(
    network: Network, params: Params, shared: np.ndarray, accumulator: Params | None = None
) -> tuple[KVCache, Params | None]:
    """The cache of the shared tokens [H], as one row; and the accumulator."""
    done = network.bind(params)(jnp.asarray(shared)[None], accumulator=accumulator)
    return constrain(network.mesh, done.cache, KEY_VALUE_AXES), done.accumulator


def prefill(
    network: Network,
    params: Params,
    prompts: Prompts,
    shared: KVCache | None = None,
    accumulator: Params | None = None,
) -> tuple[KVCache, Params | None]:
    """The cache of all but the last token, a row for each prompt; and the accumulator.

    `shared` comes from `prefill_shared`, and is None if the prompts share nothing.
    """
    assert (shared is None) == (len(prompts.shared) == 0)
    prefix = constrain(network.mesh, prompts.prefix, ["rows"])
    first = jnp.zeros_like(prompts.last_token)
    before = shared and Context(shared, first + len(prompts.shared), first)
    done = network.bind(params)(
        prefix, before, None, accumulator, jnp.asarray(prompts.prefix_length)
    )
    cache = done.cache.after(shared) if shared else done.cache
    return constrain(network.mesh, cache, KEY_VALUE_AXES), done.accumulator
