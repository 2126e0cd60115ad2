"""Learning from a step's experience: its gradient, and the optimiser's update."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from adaroll_jax.base.references import is_reference
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.grpo.experience import Example, Experience, Minibatch, Shapes
from adaroll_jax.grpo.gradient import GAPS, Computed, Gradient
from adaroll_jax.grpo.learner import Descent, Learner
from adaroll_jax.grpo.optimizer import with_schedule_count
from adaroll_jax.grpo.scorer import Scorer
from adaroll_jax.grpo.settings import Objective, Optimizer
from adaroll_jax.grpo.teacher import FrozenTeacher
from adaroll_jax.model import lora
from adaroll_jax.model.network import Network
from adaroll_jax.model.sharding import bytes_a_chip
from adaroll_jax.sampling.distribution import TokenDistribution


class Learnt(NamedTuple):
    """What a step's updates leave."""

    learner: Learner
    metrics: dict[str, float]
    logprobs: jax.Array  # [N, T], of the last minibatch, before its update
    projections: jax.Array | None = None  # [N, D], of the first minibatch's gradients


class Update:
    """`learn` consumes a `Learner` and gives the next. `descent.init` makes the first.

    `transformation` replaces the settings' optimiser. With `is_stale`, the experience is taken to
    come from earlier weights. `cache_bytes` is what sampling could use between the updates.
    """

    def __init__(
        self,
        network: Network,
        distribution: TokenDistribution,
        objective: Objective,
        optimizer: Optimizer,
        *,
        transformation: optax.GradientTransformation | None = None,
        teacher: FrozenTeacher | None = None,
        is_stale: bool = False,
        cache_bytes: int = 0,
        reuse: Reuse | None = None,
        jit: Callable[..., Any] = jax.jit,
    ) -> None:
        self._settings, self._teacher = optimizer, teacher
        self._has_own_ratio = is_stale or objective.rule().exact_ratio
        self.teacher_bytes = bytes_a_chip(teacher.shapes) if teacher else 0
        reuse, distillation = reuse or Reuse(), teacher.distillation if teacher else None
        others = (cache_bytes, jit, self.teacher_bytes)
        self.descent = reuse.made(
            Descent, network, optimizer, transformation, bool(objective.kl), *others
        )
        if is_reference(objective.name):  # a user's function may have changed since an earlier run
            reuse = Reuse()
        rows = optimizer.micro_batch
        self.gradient = reuse.made(
            Gradient, network, distribution, objective, rows, jit, is_stale, distillation
        )
        self.scorer = reuse.made(Scorer, network, distribution, rows, jit, distillation)

    def learn(self, learner: Learner, experience: Experience) -> Learnt:
        """One update for each minibatch, in each of `Optimizer.updates` passes over them."""
        if (place := experience.schedule_count) is not None:
            learner = learner._replace(
                optimizer=with_schedule_count(learner.optimizer, place, place)
            )
        batches = [self.prepared(learner, x, experience.shapes) for x in experience.minibatches]
        count, rate, passes = len(batches), self.descent.rate(learner), list[dict[str, float]]()
        if count > 1 and self._has_own_ratio:
            batches = [self._with_own_logprobs(learner, batch) for batch in batches]
        for number in range(count * self._settings.updates):
            batch, first = batches[number % count], number == 0 and count == 1
            metrics, gradient, logprobs, projected = self._computed(learner, batch, first)
            if number == 0:  # a teacher's part of the gradient says nothing of the reward's noise
                projections = None if self._teacher else projected
            if first and self._has_own_ratio:  # a sole minibatch needs no pass of its own for them
                batches = [batch.having(old_logprobs=np.array(logprobs))]
            # The frozen arrays stay the same objects, which is how the sampler recognises them.
            learned, norm = self.descent.apply(learner._replace(frozen=None), gradient)
            learner = learned._replace(frozen=learner.frozen)
            del gradient  # before the next is made
            passes.append(metrics | {"grad_norm": float(norm)})
        return Learnt(learner, _summary(passes, count) | rate, logprobs, projections)

    def prepared(self, learner: Learner, examples: list[Example], shapes: Shapes) -> Minibatch:
        batch = Minibatch.pad(examples, shapes)
        if learner.reference is None:
            return batch
        reference = lora.join(learner.reference, learner.frozen)
        return batch.having(reference_logprobs=self.scorer(reference, batch))

    def teacher_kl(self, learner: Learner, rollouts: list[Rollout]) -> float | None:
        """The mean over their tokens, with no update."""
        assert self._teacher
        if not (sequences := [x for one in rollouts for x in one.sequences if len(x.tokens)]):
            return None
        each = self.scorer.sequences(learner.weights, sequences, self._teacher.params)
        return float(np.concatenate(each).mean())

    def _computed(self, learner: Learner, batch: Minibatch, first: bool) -> Computed:
        teacher = self._teacher.params if self._teacher else None
        return self.gradient(learner.params, learner.frozen, batch, first, teacher)

    def _with_own_logprobs(self, learner: Learner, batch: Minibatch) -> Minibatch:
        """From the gradient's own program, so that the first ratio is exactly 1."""
        logprobs = self._computed(learner, batch, first=True).logprobs
        return batch.having(old_logprobs=np.array(logprobs))


def _summary(passes: list[dict[str, float]], minibatches: int) -> dict[str, float]:
    """The figures are the first epoch's, but `grad_norm` and `clipped_tokens` cover all."""
    every = {name: [x[name] for x in passes] for name in passes[0]}
    return {
        **{name: float(np.mean(values[:minibatches])) for name, values in every.items()},
        # Later minibatches have seen the weights move.
        **{name: every[name][0] for name in GAPS if name in every},
        "trained_tokens": sum(every["trained_tokens"][:minibatches]),
        "clipped_tokens": float(np.mean(every["clipped_tokens"])),
        "grad_norm": float(np.max(every["grad_norm"])),
    }
