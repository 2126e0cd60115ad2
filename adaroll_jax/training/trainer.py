"""The parts of a run, joined: one training step, and one evaluation."""

import logging
import math
import time
from typing import Any

import jax
import numpy as np

from adaroll_jax import hosts
from adaroll_jax.checks import InputError
from adaroll_jax.config.config import Config
from adaroll_jax.config.idle_settings import idle_settings
from adaroll_jax.evaluation.accuracy import evaluation_metrics
from adaroll_jax.grpo.batch import Batch, overlong_penalty
from adaroll_jax.grpo.update import Update
from adaroll_jax.model.base_model import open_model
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.progress import Progress
from adaroll_jax.randomness import Stream, sampling_key, uniform_draws
from adaroll_jax.runs.state import State
from adaroll_jax.sampling.generator import Generator
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.sampling.stopwatch import Stopwatch
from adaroll_jax.tasks.reward import make_verifier, timeouts
from adaroll_jax.tasks.splits import split_questions
from adaroll_jax.tasks.task import Task
from adaroll_jax.training.allocator_step import AllocatorStep, initial_state
from adaroll_jax.training.host_memory import release_freed_memory
from adaroll_jax.training.metrics import rollout_metrics, with_allocators_own
from adaroll_jax.training.warm_start import warm_start
from adaroll_solver import Feedback, Outcomes, TrainingSet

logger = logging.getLogger(__name__)

Row = dict[str, Any]  # of a log
SAMPLES_KEPT = 4  # held-out questions whose first completion is logged at each evaluation


class Trainer:
    """Making one reads and checks every input, and writes nothing."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.allocator = config.allocation.allocator()
        config.objective.check_functions()
        training, held_out = split_questions(config.data)
        self.verifier = make_verifier(config.data)
        self.model = open_model(config.model, make_mesh(config.mesh), config.run.seed)
        network, tokenizer, sampling = self.model.network, self.model.tokenizer, config.sampling
        self.training = Task.encode(training, tokenizer, config.data)
        self.held_out = Task.encode(held_out, tokenizer, config.data)
        self.generator = Generator(
            self.model,
            sampling.under(self.allocator),
            self.training.prompts + self.held_out.prompts,
            batch_size=config.allocation.batch_size,
        )
        self._prompts = self.generator.prompts(self.training)
        self.questions = TrainingSet(
            len(self.training),
            config.run.seed,
            prompt_tokens=np.array([len(x) - 1 - self._prompts.shared for x in self._prompts.ids]),
            rollout_tokens=max(sampling.max_new_tokens / 2, 1),
        )
        initial_state(self.allocator, self.questions)
        self._check_sizes()
        for name, cause in idle_settings(config).items():
            logger.warning("%s has no effect with %s.", name, cause)
        distribution = self.generator.distribution
        self.update = Update(network, distribution, config.objective, config.optimizer)

    def initial_state(self, progress: Progress) -> State:
        config = self.config
        if config.warm_start.steps:
            params = warm_start(
                self.model, self.training, config.warm_start, config.run.seed, progress
            )
        else:
            params = self.model.load_params()
        return State(0, self.update.init(params), initial_state(self.allocator, self.questions))

    def state_shapes(self) -> State:
        """What a checkpoint is restored into."""
        return State(0, self.update.learner_shapes, initial_state(self.allocator, self.questions))

    def step(self, state: State) -> tuple[State, Row]:
        """Samples N rollouts as the allocator says, and makes one update from them."""
        started, earlier_timeouts = time.perf_counter(), timeouts(self.verifier)
        timed, step = Stopwatch(), state.step + 1
        with timed("allocation"):
            allocation = AllocatorStep(self.allocator, state.allocator, self.questions, step)
        rollouts = self.sample(
            state, allocation, sampling_key(self.config.run.seed, Stream.TRAINING, step)
        )
        with timed("allocation"):
            allocator, feedback = allocation.finish(self.outcomes(rollouts))
        sampled = time.perf_counter()
        if self.model.folder and self.model.network.on_cpu:
            release_freed_memory()

        learner, losses = self.update.step(state.learner, self.batch(rollouts, feedback))
        if step == 1 and feedback.baselines is None and rollouts.tally.sizes.max() == 1:
            logger.warning(
                "Every group is one rollout, and the allocator gives no baselines. An advantage "
                "that compares a group's rollouts is then 0, so nothing may be learnt."
            )
        fair = self.config.allocation.min_group if self.allocator.draws_evenly else 0
        metrics = {
            "step": step,
            **rollout_metrics(rollouts, self.training.questions, fair),
            **{name: x if math.isfinite(x) else None for name, x in losses.items()},
            "grading_timeouts": int(hosts.gather(timeouts(self.verifier) - earlier_timeouts).sum()),
            "sampling_seconds": sampled - started,
            **{
                f"{x}_seconds": seconds + timed.seconds[x]
                for x, seconds in rollouts.seconds.items()
            },
            "update_seconds": time.perf_counter() - sampled,
            "seconds": time.perf_counter() - started,
        }
        return State(step, learner, allocator), with_allocators_own(metrics, feedback.metrics)

    def sample(self, state: State, allocation: AllocatorStep, key: jax.Array) -> Rollouts:
        room = self.config.sampling.prompt_room(self.allocator)
        asked = (self.training, self.verifier, key, allocation.tally, allocation.choose, room)
        return self.generator.sample(state.learner.weights, *asked)

    def outcomes(self, rollouts: Rollouts) -> Outcomes:
        """Copies, since they go to the allocator."""
        margin, limit = self.config.objective.overlong_tokens, rollouts.tokens.shape[1]
        rewards = rollouts.outcome + overlong_penalty(rollouts.length, limit, margin)
        return Outcomes(
            *map(np.array, (rollouts.group_id, rollouts.outcome, rewards, rollouts.length))
        )

    def batch(self, rollouts: Rollouts, feedback: Feedback) -> Batch:
        """In the shapes of the allocator's largest step, so that every step shares its programs."""
        tally, group_id = rollouts.tally, rollouts.group_id
        # A group shares its draw, so that skipping often spares its prompt too.
        draws = uniform_draws(self.config.run.seed, Stream.SKIPPING, tally.step, len(tally))
        return Batch(
            self._prompts.padded(tally.questions, self.allocator.most_groups),
            group_id,
            rollouts.tokens,
            rollouts.mask,
            rollouts.logprobs,
            self.outcomes(rollouts).reward,
            valid=~np.isnan(rollouts.outcome),
            weights=feedback.weights,
            baselines=feedback.baselines,
            draws=draws[group_id],
        ).padded(self.allocator.most_rollouts)

    def evaluate(self, state: State, progress: Progress) -> tuple[Row, list[Row]]:
        """pass@k on the held-out questions, and a few completions. The random keys never change."""
        samples, seed = self.config.run.eval_samples, self.config.run.seed
        batches = self.generator.evaluate(
            state.learner.weights, self.held_out, self.verifier, samples, seed, progress
        )
        first = next(batches)
        outcomes = np.concatenate([first.outcome, *(batch.outcome for batch in batches)])
        metrics = evaluation_metrics(self.held_out.questions, outcomes.reshape(-1, samples))
        examples = [
            {
                "step": state.step,
                "question": question.text,
                "answer": question.answer,
                "response": self.model.tokenizer.decode_reply(
                    first.tokens[at][first.mask[at]].tolist()
                ),
                "reward": None if np.isnan(outcomes[at]) else int(outcomes[at]),
            }
            for at, question in zip(
                np.flatnonzero(first.number == 0)[:SAMPLES_KEPT],
                self.held_out.questions,
                strict=False,
            )
        ]
        return {"step": state.step, **metrics}, examples

    def _check_sizes(self) -> None:
        config = self.config
        if config.run.eval_every and not self.held_out:
            raise InputError(
                "Data.source has too few questions to hold any out. "
                "Give a Data.eval_source, or set Run.eval_every = 0."
            )
        if self.allocator.draws_evenly and len(self.training) < config.allocation.batch_size:
            logger.warning(
                "There are %d training questions for Allocation.batch_size = %d: batches will "
                "repeat some, as separate groups.",
                *(len(self.training), config.allocation.batch_size),
            )
