"""Any weights' log-probabilities of given tokens, with no gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.grpo.experience import Example, Minibatch, Rows, Shapes, extent
from adaroll_jax.grpo.logprobs import score_micro_batch, written
from adaroll_jax.grpo.packing import Bundle, plan_bundles
from adaroll_jax.grpo.teacher import Distillation, TeacherState
from adaroll_jax.model.kv_cache import KVCache
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.sharding import sharding
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import PromptShape, prefill, prefill_shared, round_up

SEQUENCES_AT_ONCE = 64


class Scorer:
    """The KL reference, the held-out loss of fine-tuning and `model.score` all come here.

    Given a `teacher`'s weights, it gives the KL from it in place of the log-probabilities.
    """

    def __init__(
        self,
        network: Network,
        distribution: TokenDistribution,
        micro_batch: int | None,
        jit: Callable[..., Any] = jax.jit,
        distillation: Distillation | None = None,
    ) -> None:
        self._network, self._micro_batch = network, micro_batch
        jit = partial(jit, compiler_options=network.compiler_options)
        self._prefill_shared = jit(partial(prefill_shared, network))
        score = partial(
            _score_bundle, network=network, distribution=distribution, distillation=distillation
        )
        self._score_bundle = jit(score, out_shardings=sharding(network.mesh, (), ()))

    def __call__(
        self, params: Params, batch: Minibatch, teacher: Params | None = None
    ) -> np.ndarray:
        """[N, T], and 0 outside the mask. With a teacher, its prompts must share no start."""
        lengths, start = extent(batch.rows.mask).sum(axis=1), batch.prompts.shared
        shared = self._prefill_shared(params, start)[0] if len(start) else None
        logprobs = np.zeros(batch.rows.mask.shape, np.float32)
        for rows, bundle in plan_bundles(batch, lengths, self._network, self._micro_batch):
            scored = np.asarray(self._score_bundle(params, shared, rows, bundle, teacher))
            logprobs[:, : scored.shape[1]] += scored
        return logprobs

    def sequences(
        self, params: Params, sequences: Sequence[TokenSequence], teacher: Params | None = None
    ) -> list[np.ndarray]:
        """Those of each one's own tokens. Like lengths go together, in few shapes."""
        order = sorted(range(len(sequences)), key=lambda at: len(sequences[at].tokens))
        found, count = {}, min(round_up(len(order)), SEQUENCES_AT_ONCE)
        for start in range(0, len(order), count):
            taken = [sequences[at] for at in order[start : start + count]]
            prompt = PromptShape(round_up(max(len(x.prompt) for x in taken)))
            shapes = Shapes(prompt, count, count, round_up(len(taken[-1].tokens)))
            examples = [Example(x, np.zeros(()), x.logprobs) for x in taken]
            batch = Minibatch.pad(examples, shapes)
            scored = self(params, batch, teacher)
            for at, row, mask in zip(order[start:], scored, batch.rows.mask, strict=False):
                found[at] = row[mask]
        return [found[at] for at in range(len(sequences))]


def _score_bundle(
    params: Params,
    shared: KVCache | None,
    rows: Rows,
    bundle: Bundle,
    teacher_params: Params | None,
    *,
    network: Network,
    distribution: TokenDistribution,
    distillation: Distillation | None,
) -> jax.Array:
    prefixes, _ = prefill(network, params, bundle.prompts, shared)
    score = partial(score_micro_batch, network, distribution, params, prefixes, rows, bundle)
    if distillation and teacher_params:
        teacher = distillation.after(bundle.prompts, TeacherState(teacher_params, None))
        score = partial(score, distillation=distillation, teacher=teacher)

    def add(at: jax.Array, table: jax.Array) -> jax.Array:
        scored = score(at)
        values = scored.logprobs if scored.teacher_kl is None else scored.teacher_kl
        return written(table, bundle, at, values)

    return jax.lax.fori_loop(0, bundle.used, add, jnp.zeros(rows.mask.shape))
