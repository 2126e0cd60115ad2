"""What the sampler returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from adaroll_jax.rewards.weighted import Scores
from adaroll_jax.sampling.engine import History
from adaroll_solver import Tally


@dataclass(frozen=True)
class Rollouts:
    """N flat rollouts, ordered by group and then by when they started."""

    group_id: np.ndarray  # [N], numbered in order of opening
    number: np.ndarray  # [N], the rollout's index in its group
    tokens: np.ndarray  # [N, T], padded with 0
    logprobs: np.ndarray  # [N, T], under the distribution that was sampled; 0 outside `mask`
    length: np.ndarray  # [N], the tokens that were sampled, with the stop token
    stopped: np.ndarray  # [N]; False where the limit on new tokens cut it off
    scores: Scores
    tally: Tally
    slot_steps: int  # slots × decode steps, of which `length.sum()` gave a token
    seconds: dict[str, float]  # spent on prefill, decode, grading and allocation
    histories: Sequence[History] = ()  # one for each rollout, if they are episodes

    @property
    def mask(self) -> np.ndarray:
        """[N, T]: the tokens that were sampled."""
        given = np.array([x.given for x in self.histories] or np.zeros_like(self.tokens), bool)
        extent = self.length + given.sum(axis=1)
        return (np.arange(self.tokens.shape[1]) < extent[:, None]) & ~given

    def completion(self, index: int) -> list[int]:
        given = self.histories[index].given.sum() if self.histories else 0
        return self.tokens[index, : self.length[index] + given].tolist()
