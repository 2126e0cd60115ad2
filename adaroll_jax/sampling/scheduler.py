"""The scheduler: grade what has finished, and refill the engine as the allocator says."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.rewards.scoring import Scores
from adaroll_jax.sampling.engine import Engine, Finished, History, Request
from adaroll_jax.sampling.grading import Grading, NoGrading
from adaroll_solver import Tally

Choose = Callable[[Tally, int], np.ndarray]  # (the tally, free slots) → the group of each to start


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
    routes: np.ndarray | None = None  # [N, T], if the engine gave them

    @property
    def mask(self) -> np.ndarray:
        """[N, T]: the tokens that were sampled."""
        given = np.array([x.given for x in self.histories] or np.zeros_like(self.tokens), bool)
        extent = self.length + given.sum(axis=1)
        return (np.arange(self.tokens.shape[1]) < extent[:, None]) & ~given

    def completion(self, index: int) -> list[int]:
        given = self.histories[index].given.sum() if self.histories else 0
        return self.tokens[index, : self.length[index] + given].tolist()


def schedule(
    engine: Engine, request: Request, choose: Choose, grading: Grading | NoGrading | None = None
) -> Rollouts:
    """Runs rollouts until `choose` names no more and every one that started has finished."""
    timed, tally = Stopwatch(), request.tally
    grading = grading or NoGrading()
    finished: list[Finished] = []
    with timed("prefill"):
        decoding = engine.open(request, timed)
    while True:
        with timed("allocation"):
            chosen = choose(tally, request.slots(engine.capacity) - len(decoding))
        new = [(int(group), tally.start(group)) for group in chosen]
        if new or len(decoding):
            with timed("decode"):
                decoding.start(new)
                ended = decoding.advance()
            finished += ended
            with timed("grading"):
                grading.add(ended)
        elif grading.is_awaited():  # the allocator may want more once it knows these outcomes
            with timed("grading"):
                grading.report_all()
        else:
            break

    order = sorted(range(len(finished)), key=lambda index: finished[index][:2])
    with timed("grading"):
        scores = grading.finish(order)
    *columns, histories, routes = zip(*(finished[index] for index in order), strict=True)
    group_id, number, tokens, logprobs, length, stopped = map(np.array, columns)
    if histories := tuple(filter(None, histories)):
        length -= [history.given.sum() for history in histories]
    sampled = (group_id, number, tokens, logprobs, length, stopped)
    stacked, seconds = jax.tree.map(lambda *xs: np.array(xs), *routes), dict(timed.seconds)
    return Rollouts(*sampled, scores, tally, decoding.slot_steps, seconds, histories, stacked)
