"""From questions to scored rollouts, for a training step or an evaluation."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.base.signals import Signals
from adaroll_jax.data.settings import Data
from adaroll_jax.data.task import Task
from adaroll_jax.episodes.dialogue import Dialogue
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Params
from adaroll_jax.rewards.protocol import Reply, TrainerState
from adaroll_jax.rewards.scoring import Rewards
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.engine import Engine, EngineChoice, Finished, Request
from adaroll_jax.sampling.grading import Grading
from adaroll_jax.sampling.prompts import PromptSet
from adaroll_jax.sampling.scheduler import Choose, Rollouts, schedule
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.sampling.slots.engine import SlotEngine
from adaroll_jax.sampling.slots.programs import Programs
from adaroll_jax.sampling.stop_strings import StopStrings
from adaroll_jax.sampling.turns import TurnEngine
from adaroll_solver import Tally


class Sampler:
    """Samples for any of `tasks`, with programs whose shapes fit them all.

    `temperature` replaces the settings', and may be 0 for greedy decoding. A batch is given up
    between refills, once `signals` has had one.
    """

    def __init__(
        self,
        model: BaseModel,
        settings: Sampling,
        data: Data,
        tasks: Sequence[Task],
        rewards: Rewards | None,
        reuse: Reuse,
        *,
        temperature: float | None = None,
        engine: EngineChoice | None = None,
        signals: Signals | None = None,
    ) -> None:
        self._prompts = PromptSet.of([ids for task in tasks for ids in task.prompts])
        self.settings, self._rewards, self._signals = settings, rewards, signals or Signals()
        longest_prompt, positions = self._prompts.longest, model.network.shape.max_positions
        if longest_prompt + settings.max_new_tokens > positions:
            raise InputError(
                f"the longest prompt ({longest_prompt} tokens) and Sampling.max_new_tokens = "
                f"{settings.max_new_tokens} pass the model's {positions} positions. "
                "Lower that, or Data.max_prompt_tokens."
            )
        temperature = settings.temperature if temperature is None else temperature
        self.distribution = TokenDistribution(
            model.tokenizer.vocab_size, temperature, settings.top_p, settings.top_k
        )
        self._stops = StopStrings(settings.stop, model.tokenizer)
        if engine is None:
            programs = reuse.made(
                Programs, model.network, self.distribution, self._stops.stop_ids, settings
            )
            engine = SlotEngine(programs, self._stops)
        self._engine = made_engine(engine, model, settings)
        if rules := tasks[0].rules:
            width = min(settings.max_episode_tokens, positions - longest_prompt)
            if width < settings.max_new_tokens:
                raise InputError(
                    f"Sampling.max_episode_tokens = {width} must be at least "
                    f"Sampling.max_new_tokens = {settings.max_new_tokens}"
                )
            dialogue = Dialogue(model.tokenizer, data, rules.schemas)
            self._engine = TurnEngine(self._engine, rules, dialogue, self._stops, settings, width)

    def prompts(self, task: Task) -> PromptSet:
        return dataclasses.replace(self._prompts, ids=task.prompts)

    def response(self, task: Task, rollouts: Rollouts, index: int) -> str:
        """A rollout's text. That of an episode is its last reply."""
        if rollouts.histories:
            return rollouts.histories[index].transcript[-1].content
        question = task.questions[rollouts.tally.questions[rollouts.group_id[index]]]
        return self._stops.text(rollouts.completion(index), question.opens_thinking)

    def sample(
        self,
        params: Params,
        task: Task,
        key: jax.Array,
        tally: Tally,
        choose: Choose,
        *,
        state: TrainerState,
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
                turns, last = history.transcript, history.transcript[-1]
                text = "" if last.more else last.content  # a call is no answer
                return Reply(
                    question, text, ids, turns, history.reward, *history.last_reply, *history[-2:]
                )
            opened = question.opens_thinking
            text = self._stops.text(ids, opened)
            return Reply(question, text, ids, ended=rollout.stopped, opened=opened)

        def refill(tally: Tally, count: int) -> np.ndarray:
            self._signals.stop_if_asked()
            return choose(tally, count)

        request = Request(params, self.prompts(task), key, tally, room)._replace(
            questions=task.questions, in_flight=in_flight, distribution=self.distribution
        )
        grading = None
        if self._rewards:
            grading = Grading(self._rewards, reply, tally, state, adaptive_budget)
        try:
            rollouts = schedule(self._engine, request, refill, grading)
        finally:
            if task.rules:
                with self._signals.shielded():
                    task.rules.close_episodes()
        self._signals.stop_if_asked()  # a signal may have cut the last rewards short
        return rollouts


def made_engine(given: EngineChoice, model: BaseModel, settings: Sampling) -> Engine:
    is_made = isinstance(given, Engine) and not isinstance(given, type)
    engine = given(model, settings) if callable(given) and not is_made else given
    if not isinstance(engine, Engine):
        raise InputError(
            "engine must have `capacity` and `open`, or be a function of (model, settings) that "
            f"makes one that has, not {engine!r:.80}"
        )
    return engine
