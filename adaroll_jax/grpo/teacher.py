"""A frozen teacher, and the student's reverse KL from it at each token."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.model.kv_cache import KVCache
from adaroll_jax.model.lora import LARGE_NAMES
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import laid_out_as
from adaroll_jax.model.weights import checksum
from adaroll_jax.sampling.prompts import Prompts, prefill


class TeacherState(NamedTuple):
    """What a program is given of the teacher."""

    params: Params
    cache: KVCache | None  # of the tokens before those that the program computes


class Distillation(NamedTuple):
    """All that the update's programs are compiled for."""

    network: Network  # the teacher's
    weight: float  # of the mean KL in the loss
    vocab_size: int  # the ids that both models have
    stop_ids: tuple[int, ...]  # of either

    def check_context(self, longest: int) -> None:
        if longest > (positions := self.network.shape.max_positions):
            raise InputError(
                f"The teacher's context of {positions} positions is too short for a rollout, which "
                f"may have {longest} tokens with its prompt. Lower Sampling.max_new_tokens, or for "
                "episodes Sampling.max_episode_tokens."
            )

    def after(self, prompts: Prompts, teacher: TeacherState) -> TeacherState:
        """From the cache of the prompts' shared start, to that of the prompts."""
        cache, _ = prefill(self.network, teacher.params, prompts, teacher.cache)
        return teacher._replace(cache=cache)

    def divergence(self, student: jax.Array, teacher: jax.Array, temperature: float) -> jax.Array:
        """Σ p·log(p / q), from logits [..., V]. All the stop tokens count as one token."""
        log_p, log_q = (
            jax.nn.log_softmax(logits[..., : self.vocab_size] / temperature)
            for logits in (student, teacher)
        )
        is_stop = np.isin(np.arange(self.vocab_size), self.stop_ids)
        stop_p, stop_q = (jax.nn.logsumexp(x[..., is_stop], axis=-1) for x in (log_p, log_q))
        others = jnp.where(is_stop, 0, jnp.exp(log_p) * (log_p - log_q)).sum(axis=-1)
        return others + jnp.exp(stop_p) * (stop_p - stop_q)


class FrozenTeacher:
    """Its weights load when they are first needed, and are held in the dtype that computes.

    `described` is all else that gives them their meaning, as JSON.
    """

    def __init__(
        self, distillation: Distillation, load_params: Callable[[], Params], **described: Any
    ) -> None:
        self.distillation, self.load_params, self._described = distillation, load_params, described
        network = distillation.network
        shapes = jax.eval_shape(lambda x: _narrowed(x, network.dtype), network.param_shapes)
        self.shapes = jax.tree.map(laid_out_as, shapes, network.param_shardings)

    @cached_property
    def params(self) -> Params:
        return _narrowed(self.load_params(), self.distillation.network.dtype)

    def description(self) -> dict[str, Any]:
        """For run.json. The weights count in bfloat16, so it is the same on any device."""
        return self._described | {"weights": checksum(self.params, rounded=True)}


def _narrowed(params: Params, dtype: Any) -> Params:
    def held(path: tuple[Any, ...], x: jax.Array) -> jax.Array:
        return x.astype(dtype) if getattr(path[-1], "key", None) in LARGE_NAMES else x

    return jax.tree.map_with_path(held, params)
