"""What passes from sampling to learning, and the padded arrays that the update makes of it."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import chex
import jax
import numpy as np

from adaroll_jax.data.rollout import TokenSequence, padded
from adaroll_jax.sampling.prompts import Prompts, PromptShape, round_up


class Example(NamedTuple):
    """One of a rollout's sequences, with its credit."""

    sequence: TokenSequence
    advantage: np.ndarray  # one number, or [T]
    weight: np.ndarray  # [T], each token's in the loss
    rollout: int = 0  # the one that it belongs to, by its place in the step


class Shapes(NamedTuple):
    """Those of a run's largest step. Every step is padded to them, so all share their programs."""

    prompt: PromptShape
    prompts: int  # B
    sequences: int  # N
    tokens: int  # T, after a prompt


class Experience(NamedTuple):
    """All that the update sees of a step."""

    minibatches: list[list[Example]]
    shapes: Shapes
    schedule_count: int | None = None  # the update's place in the schedule, if not the next one

    def scores(self, projections: np.ndarray, rollouts: int) -> np.ndarray:
        """[rollouts, D]: as `Allocator.measure` takes them, from the first minibatch."""
        scores = np.zeros((rollouts, projections.shape[1]), np.float32)
        for example, projection in zip(self.minibatches[0], projections, strict=False):
            scores[example.rollout] -= np.sign(example.advantage.sum()) * projection
        return scores


class Rows(NamedTuple):
    """All that the loss needs of each sequence, which can so be computed apart from the others."""

    tokens: chex.Array  # [N, T]
    mask: chex.Array  # [N, T]
    weight: chex.Array  # [N, T]
    advantage: chex.Array  # [N], or [N, T]
    share: chex.Array  # [N], the weight of each of its tokens in a plain mean over the minibatch
    sampled_logprobs: chex.Array  # [N, T], at which the tokens were drawn
    old_logprobs: chex.Array  # [N, T], which the ratio divides by
    reference_logprobs: chex.Array | None = None  # [N, T], for the KL term
    routes: chex.Array | None = None  # [N, T], the sampler's choices of experts

    def narrowed(self, width: int) -> Self:
        return jax.tree.map(lambda x: x[:, :width] if x.ndim > 1 else x, self)


class Minibatch(NamedTuple):
    """Which rows share a prompt lives in `prompt_id`'s values, and never in a shape."""

    prompts: Prompts  # B of them
    prompt_id: np.ndarray  # [N]
    rows: Rows

    @classmethod
    def pad(cls, examples: Sequence[Example], shapes: Shapes) -> Self:
        """Rollouts of several sequences may pass `shapes`, which then grow."""
        sequences, distinct = [x.sequence for x in examples], dict[tuple[int, ...], int]()
        prompt_id = [distinct.setdefault(tuple(x.prompt), len(distinct)) for x in sequences]
        count, height = (
            most if needed <= most else round_up(needed)
            for needed, most in ((len(distinct), shapes.prompts), (len(examples), shapes.sequences))
        )

        def table(rows: list[np.ndarray], dtype: type) -> np.ndarray:
            return padded(rows, height, shapes.tokens, dtype)

        def column(values: Sequence[object], dtype: type) -> np.ndarray:
            return np.pad(np.array(values, dtype), (0, height - len(values)))

        mask, advantages = table([x.mask for x in sequences], bool), [x.advantage for x in examples]
        logprobs = table([x.logprobs for x in sequences], np.float32)
        routes = [x.routes for x in sequences if x.routes is not None]
        rows = Rows(
            tokens=table([x.tokens for x in sequences], np.int32),
            mask=mask,
            weight=table([x.weight for x in examples], np.float32),
            advantage=(table if any(map(np.ndim, advantages)) else column)(advantages, np.float32),
            share=np.full(height, 1 / max(mask.sum(), 1), np.float32),
            sampled_logprobs=logprobs,
            old_logprobs=logprobs,
            routes=table(routes, np.int32) if routes else None,
        )
        prompts = shapes.prompt.holding(list(distinct)).padded(list(distinct), count)
        return cls(prompts, column(prompt_id, np.int32), rows)

    def having(self, **parts: chex.Array) -> Self:
        return self._replace(rows=self.rows._replace(**parts))


def extent(mask: chex.Array) -> chex.Array:
    """[N, T]: every token up to the last one of `mask`, all of which the model has to read."""
    positions = np.arange(1, mask.shape[-1] + 1)
    return positions <= (mask * positions).max(axis=-1, keepdims=True)
