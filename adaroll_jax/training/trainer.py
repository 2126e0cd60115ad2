"""The parts of a run, joined: one training step, and one evaluation."""

import logging
import math
import time
from functools import partial
from typing import Any

import jax
import numpy as np

from adaroll_jax.base.progress import Progress
from adaroll_jax.base.randomness import Stream, sampling_key, uniform_draws
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.config.allocation import name_of
from adaroll_jax.config.components import (
    NO_OBJECTS,
    Objects,
    allocator_of,
    check_objective,
    optimizer_of,
    why_groups_are_needed,
)
from adaroll_jax.config.config import Config
from adaroll_jax.config.idle_settings import idle_settings
from adaroll_jax.config.rewards import make_rewards
from adaroll_jax.data.splits import split_questions
from adaroll_jax.data.task import Task
from adaroll_jax.grpo.advantage import advantages
from adaroll_jax.grpo.batch import Batch, overlong_penalty
from adaroll_jax.grpo.update import Update
from adaroll_jax.inference.held_out import HeldOut
from adaroll_jax.model.base_model import open_model
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.settings import TEXT_VERSION
from adaroll_jax.rewards.protocol import TrainerState
from adaroll_jax.runs.state import State
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.sampling.sampler import Sampler
from adaroll_jax.sampling.stopwatch import Stopwatch
from adaroll_jax.training.host_memory import release_freed_memory
from adaroll_jax.training.metrics import check_allocators_names, rollout_metrics
from adaroll_jax.training.warm_start import warm_start
from adaroll_solver import Allocator, Feedback, Outcomes, TrainingSet
from adaroll_solver.allocation.auto import Auto
from adaroll_solver.allocation.driver import AllocatorStep, initial_state

logger = logging.getLogger(__name__)

Row = dict[str, Any]  # of a log


class Trainer:
    """Making one reads and checks every input, and writes nothing."""

    def __init__(
        self,
        config: Config,
        objects: Objects = NO_OBJECTS,
        reuse: Reuse | None = None,
        text_version: int = TEXT_VERSION,
    ) -> None:
        self.config = config = config.with_decay_fixed()
        self.objects, self._reuse, self.text_version = objects, reuse or Reuse(), text_version
        self.allocator = allocator_of(config, objects)
        self.optimizer = optimizer_of(config.optimizer, objects.optimizer)
        check_objective(config.objective, objects.advantage)
        self.rewards = make_rewards(
            config.data, objects.rewards, objects.tools, objects.environment
        )
        if isinstance(self.allocator, Auto):
            count = sum(config.data.reward_weights.get(x, 1) != 0 for x in self.rewards.by_name)
            self.allocator.groups_needed = why_groups_are_needed(config.objective, objects, count)
        training, sets = split_questions(
            config.data, self.rewards, objects.data, objects.eval_data, text_version
        )

        self.model = open_model(
            config.model, make_mesh(config.mesh), config.run.seed, self._reuse, text_version
        )
        tokenizer, sampling = self.model.tokenizer, config.sampling.under(self.allocator)
        encode = partial(
            Task.encode, tokenizer=tokenizer, data=config.data, rules=self.rewards.rules
        )
        self.training, tasks = encode(training), {name: encode(x) for name, x in sets.items()}
        prompts = [ids for task in (self.training, *tasks.values()) for ids in task.prompts]
        self.sampler, evaluating = (
            Sampler(
                self.model, sampling, config.data, prompts, self.rewards, self._reuse, temperature
            )
            for temperature in (None, config.run.eval_temperature)
        )
        self.held_out = HeldOut(tasks, evaluating, self.rewards, config)
        self._prompts = self.sampler.prompts(self.training)
        self.questions = TrainingSet(
            len(self.training),
            config.run.seed,
            prompt_tokens=np.array([len(x) - 1 - self._prompts.shared for x in self._prompts.ids]),
            rollout_tokens=max(sampling.max_new_tokens / 2, 1),
        )
        self._first_allocator_state = initial_state(self.allocator, self.questions)
        self.update = Update(
            self.model.network,
            self.sampler.distribution,
            config.objective,
            config.optimizer,
            advantage=objects.advantage,
            transformation=self.optimizer,
            reuse=self._reuse,
        )
        self._warn_of_settings()

    def initial_state(self, progress: Progress) -> State:
        settings, seed = self.config.warm_start, self.config.run.seed
        if settings.steps:
            params = warm_start(self.model, self.training, settings, seed, progress, self._reuse)
        else:
            params = self.model.load_params()
        return State(0, self.update.init(params), self._first_allocator_state)

    def state_shapes(self) -> State:
        """What a checkpoint is restored into."""
        return State(0, self.update.learner_shapes, self._first_allocator_state)

    def step(self, state: State) -> tuple[State, Row, Rollouts]:
        """Samples N rollouts as the allocator says, and learns from them."""
        started, timed, step = time.perf_counter(), Stopwatch(), state.step + 1
        with timed("allocation"):
            allocation = AllocatorStep(self.allocator, state.allocator, self.questions, step)
        key = sampling_key(self.config.run.seed, Stream.TRAINING, step)
        rollouts = self.sample(state, allocation, key)
        rule = allocation.rule
        with timed("allocation"):
            allocator, feedback = allocation.finish(self.outcomes(rollouts))
        sampled = time.perf_counter()
        if self.model.folder and self.model.network.on_cpu:
            release_freed_memory()

        # Whatever can be refused comes first, since the update consumes the state.
        self._check_advantages(rollouts, feedback)
        fair = self.config.allocation.min_group if rule.draws_evenly else 0
        of_rollouts = {"step": step, "allocator": name_of(rule)}
        if self.objects.allocator is None and (reason := self.config.allocation.why_adaroll):
            of_rollouts["allocator_reason"] = reason
        of_rollouts |= rollout_metrics(rollouts, self.training.questions, fair)
        check_allocators_names(of_rollouts, feedback.metrics)
        rate = self.update.learning_rate(state.learner)
        learner, losses = self.update.step(state.learner, self.batch(rollouts, feedback, rule))
        metrics = {
            **of_rollouts,
            **{name: x if math.isfinite(x) else None for name, x in (losses | rate).items()},
            "sampling_seconds": sampled - started,
            **{f"{name}_seconds": x + timed.seconds[name] for name, x in rollouts.seconds.items()},
            "update_seconds": time.perf_counter() - sampled,
            "seconds": time.perf_counter() - started,
            **feedback.metrics,
        }
        generated = (state.rollouts or 0) + len(rollouts.length)
        return State(step, learner, allocator, generated), metrics, rollouts

    def evaluate(self, state: State, progress: Progress) -> tuple[Row, list[Row]]:
        """The held-out figures, and a few completions."""
        self.held_out.sampler.trainer_state = TrainerState(state.step, self.config.run.steps or 1)
        return self.held_out.evaluate(state.learner.weights, state.step, progress)

    def sample(self, state: State, allocation: AllocatorStep, key: jax.Array) -> Rollouts:
        self.sampler.trainer_state = TrainerState(state.step, self.config.run.steps or 1)
        rule = allocation.rule
        return self.sampler.sample(
            state.learner.weights,
            self.training,
            key,
            allocation.tally,
            allocation.choose,
            room=self.config.sampling.prompt_room(rule),
            adaptive_budget=rule.most_rollouts if rule.is_adaptive else 0,
            in_flight=rule.max_in_flight,
        )

    def outcomes(self, rollouts: Rollouts) -> Outcomes:
        """Copies, since they go to the allocator."""
        columns = (rollouts.group_id, rollouts.scores.success, self._rewards(rollouts))
        return Outcomes(*map(np.array, (*columns, rollouts.length, rollouts.logprobs)))

    def batch(self, rollouts: Rollouts, feedback: Feedback, rule: Allocator) -> Batch:
        """In the shapes of the rule's largest step, so that every step shares its programs."""
        tally, group_id = rollouts.tally, rollouts.group_id
        # A group shares its draw, so that skipping often spares its prompt too.
        draws = uniform_draws(self.config.run.seed, Stream.SKIPPING, tally.step, len(tally))
        weights = feedback.weights
        if feedback.usual_tokens and self.config.objective.name == "grpo":
            # This cancels the objective's division by each rollout's own length.
            weights = rollouts.length / feedback.usual_tokens * (1 if weights is None else weights)
        return Batch(
            self._prompts.padded(tally.questions, rule.most_groups),
            group_id,
            rollouts.tokens,
            rollouts.mask,
            rollouts.logprobs,
            self._rewards(rollouts),
            valid=~np.isnan(rollouts.scores.reward),
            weights=weights,
            baselines=feedback.baselines,
            draws=draws[group_id],
            chances=feedback.chances,
        ).padded(rule.most_rollouts)

    def _rewards(self, rollouts: Rollouts) -> np.ndarray:
        """With the objective's penalty on length."""
        margin, limit = self.config.objective.overlong_tokens, self.config.sampling.max_new_tokens
        longest = np.array([x.longest_reply for x in rollouts.histories] or rollouts.length)
        return rollouts.scores.reward + overlong_penalty(longest, limit, margin)

    def _check_advantages(self, rollouts: Rollouts, feedback: Feedback) -> None:
        if feedback.baselines is not None:
            return
        tally, kind = rollouts.tally, self.objects.advantage or self.config.objective.advantage
        if tally.step == 1 and tally.sizes.max() == 1:
            logger.warning(
                "Every group is one rollout, and the allocator gives no baselines. An advantage "
                "that compares a group's rollouts is then 0, so nothing may be learnt."
            )
        rewards = rollouts.scores.reward
        if kind == "multi_scale" and len(np.unique(rewards[~np.isnan(rewards)])) > 2:
            advantages(rewards, rollouts.group_id, len(tally), kind)  # under jit it cannot refuse

    def _warn_of_settings(self) -> None:
        for name, cause in idle_settings(self.config, self.objects).items():
            logger.warning("%s has no effect with %s.", name, cause)
        for name in self.config.data.chat_template_kwargs:
            if name not in (self.model.tokenizer.chat_template or ""):
                logger.warning("The model has no chat template that reads %r.", name)
        if self.allocator.draws_evenly and len(self.training) < self.allocator.batch_size:
            logger.warning(
                "There are %d training questions for Allocation.batch_size = %d: batches will "
                "repeat some, as separate groups.",
                *(len(self.training), self.allocator.batch_size),
            )
