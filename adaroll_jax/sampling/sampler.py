"""From questions to scored rollouts, for a training step or an evaluation."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.randomness import Stream, sampling_key
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.data.settings import Data
from adaroll_jax.data.task import Task
from adaroll_jax.episodes.dialogue import Dialogue
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Params
from adaroll_jax.rewards.protocol import Reply, TrainerState
from adaroll_jax.rewards.weighted import Rewards
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.engine import Engine, Finished, Request
from adaroll_jax.sampling.grading import Grading
from adaroll_jax.sampling.prompts import PromptSet
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.sampling.scheduler import Choose, schedule
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.sampling.slots.engine import SlotEngine
from adaroll_jax.sampling.slots.programs import Programs
from adaroll_jax.sampling.stop_strings import StopStrings
from adaroll_jax.sampling.turns import TurnEngine
from adaroll_solver import Tally


class Sampler:
    """Samples for any of `prompts`, with programs whose shapes fit them all.

    `temperature` replaces the settings', and may be 0 for greedy decoding.
    """

    def __init__(
        self,
        model: BaseModel,
        settings: Sampling,
        data: Data,
        prompts: list[list[int]],
        rewards: Rewards | None,
        reuse: Reuse,
        temperature: float | None = None,
    ) -> None:
        self._prompts, self._rewards = PromptSet.of(prompts), rewards
        longest_prompt, positions = self._prompts.longest, model.network.shape.max_positions
        if longest_prompt + settings.max_new_tokens > positions:
            raise InputError(
                f"the longest prompt ({longest_prompt} tokens) and Sampling.max_new_tokens = "
                f"{settings.max_new_tokens} pass the model's {positions} positions. "
                "Lower that, or Data.max_prompt_tokens."
            )
        self.between_refills: Callable[[], None] = lambda: None  # may raise, to give a batch up
        self.trainer_state = TrainerState()
        temperature = settings.temperature if temperature is None else temperature
        self.distribution = TokenDistribution(
            model.tokenizer.vocab_size, temperature, settings.top_p
        )
        self._stops = StopStrings(settings.stop, model.tokenizer)
        programs = reuse.made(
            Programs, model.network, self.distribution, self._stops.stop_ids, settings
        )
        self._engine: Engine = SlotEngine(programs, self._stops)
        if rewards and rewards.rules:
            width = min(settings.max_episode_tokens, positions - longest_prompt)
            if width < settings.max_new_tokens:
                raise InputError(
                    f"Sampling.max_episode_tokens = {width} must be at least "
                    f"Sampling.max_new_tokens = {settings.max_new_tokens}"
                )
            dialogue = Dialogue(model.tokenizer, data, rewards.rules.schemas)
            self._engine = TurnEngine(
                self._engine, rewards.rules, dialogue, self._stops, settings, width
            )

    def prompts(self, task: Task) -> PromptSet:
        return dataclasses.replace(self._prompts, ids=task.prompts)

    def response(self, rollouts: Rollouts, index: int) -> str:
        """A rollout's text, as its rewards saw it. That of an episode is its last reply."""
        if rollouts.histories:
            return rollouts.histories[index].transcript[-1].content
        return self._stops.text(rollouts.completion(index))

    def sample(
        self,
        params: Params,
        task: Task,
        key: jax.Array,
        tally: Tally,
        choose: Choose,
        *,
        room: int,
        adaptive_budget: int,
        in_flight: int | None = None,
    ) -> Rollouts:
        """For the questions of `task` that `tally` opens. `room` prompts are held at once.

        `choose` is told of outcomes until `adaptive_budget` rollouts have started.
        """

        def reply(rollout: Finished) -> Reply:
            ids = rollout.tokens[: rollout.length].tolist()
            question = task.questions[tally.questions[rollout.group]]
            if history := rollout.history:
                turns = history.transcript
                return Reply(question, turns[-1].content, ids, turns, history.reward)
            return Reply(question, self._stops.text(ids), ids)

        def refill(tally: Tally, count: int) -> np.ndarray:
            self.between_refills()
            return choose(tally, count)

        request = Request(params, self.prompts(task), key, tally, room)
        request = request._replace(questions=task.questions, in_flight=in_flight)
        grading = None
        if self._rewards:
            grading = Grading(self._rewards, reply, tally, self.trainer_state, adaptive_budget)
        rollouts = schedule(self._engine, request, refill, grading)
        self.between_refills()  # a signal may have cut the last rewards short
        return rollouts

    def sample_each(
        self,
        params: Params,
        task: Task,
        samples: int,
        *,
        batch_size: int,
        seed: int,
        progress: Progress,
        until_success: bool = False,
    ) -> Iterator[Rollouts]:
        """`samples` rollouts for each question, `batch_size` questions at a time."""
        choose = _until_success if until_success else _as_planned
        for start in progress.track("Evaluation", range(0, len(task), batch_size)):
            tally = Tally(len(task))
            tally.open(np.arange(start, min(start + batch_size, len(task))), samples)
            key = sampling_key(seed, Stream.EVALUATION, start)
            adaptive = len(tally) * samples if until_success else 0
            yield self.sample(
                params, task, key, tally, choose, room=batch_size, adaptive_budget=adaptive
            )


def _as_planned(tally: Tally, count: int) -> np.ndarray:
    return tally.fill(tally.planned, count)


def _until_success(tally: Tally, count: int) -> np.ndarray:
    """Fills the slots from the unsolved questions, the least tried first."""
    ahead = tally.sizes[:, None] + np.arange(count)
    group, rollout = np.nonzero((ahead < tally.planned[:, None]) & (tally.successes == 0)[:, None])
    return group[np.argsort(ahead[group, rollout], kind="stable")][:count]
