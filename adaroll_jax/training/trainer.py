"""The parts of a run, joined: one training step, and one evaluation."""

import dataclasses
import logging
import math
import time
from functools import partial
from typing import Any

import numpy as np

from adaroll_jax import hosts
from adaroll_jax.allocation.protocol import Oversampling
from adaroll_jax.checks import InputError
from adaroll_jax.config.config import Config
from adaroll_jax.config.idle_settings import idle_settings
from adaroll_jax.evaluation.accuracy import evaluation_metrics
from adaroll_jax.grpo.batch import Batch, overlong_penalty
from adaroll_jax.grpo.update import Update
from adaroll_jax.model.base_model import open_model
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.progress import Progress
from adaroll_jax.randomness import Stream, batch_at, sampling_key
from adaroll_jax.runs.state import State
from adaroll_jax.sampling.generator import Generator
from adaroll_jax.sampling.prompts import Prompts
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.tasks.reward import make_verifier, timeouts
from adaroll_jax.tasks.splits import split_questions
from adaroll_jax.tasks.task import Task
from adaroll_jax.training.host_memory import release_freed_memory
from adaroll_jax.training.metrics import rollout_metrics
from adaroll_jax.training.warm_start import warm_start

logger = logging.getLogger(__name__)

Row = dict[str, Any]  # of a log
SAMPLES_KEPT = 4  # held-out questions whose first completion is logged at each evaluation


class Trainer:
    """Making one reads and checks every input, and writes nothing."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.allocator = config.allocation.allocator()
        self._oversampling = self.allocator if isinstance(self.allocator, Oversampling) else None
        config.objective.check_functions()
        training, held_out = split_questions(config.data)
        self.verifier = make_verifier(config.data)
        self.model = open_model(config.model, make_mesh(config.mesh), config.run.seed)
        network, tokenizer, sampling = self.model.network, self.model.tokenizer, config.sampling
        self.training = Task.encode(training, tokenizer, config.data)
        self.held_out = Task.encode(held_out, tokenizer, config.data)
        self.generator = Generator(
            self.model,
            dataclasses.replace(sampling, slots=min(sampling.slots, self.allocator.max_in_flight)),
            batch_size=config.allocation.batch_size,
            longest_prompt=max(map(len, self.training.prompts + self.held_out.prompts)),
        )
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
        return State(0, self.update.init(params), self.allocator.init(len(self.training)))

    def state_shapes(self) -> State:
        """What a checkpoint is restored into."""
        return State(0, self.update.learner_shapes, self.allocator.init(len(self.training)))

    def step(self, state: State) -> tuple[State, Row]:
        """Samples N rollouts as the allocator says, and makes one update from them."""
        started, earlier_timeouts = time.perf_counter(), timeouts(self.verifier)
        step, seed, allocation = state.step + 1, self.config.run.seed, self.config.allocation
        offered = self._oversampling.candidates if self._oversampling else allocation.batch_size
        questions = batch_at(seed, Stream.TRAINING, step, offered, len(self.training))
        task = self.training.select(questions)
        prompts, rollouts = self.generator.sample(
            state.learner.weights,
            task,
            self.verifier,
            sampling_key(seed, Stream.TRAINING, step),
            partial(self.allocator.choose, state.allocator, questions),
        )
        sampled = time.perf_counter()
        if self.model.folder and self.model.network.on_cpu:
            release_freed_memory()

        learner, losses = self.update.step(state.learner, self._batch(prompts, rollouts))
        updated = time.perf_counter()
        metrics = {
            "step": step,
            **rollout_metrics(rollouts, task.questions, allocation.min_group),
            **{name: x if math.isfinite(x) else None for name, x in losses.items()},
            "grading_timeouts": int(hosts.gather(timeouts(self.verifier) - earlier_timeouts).sum()),
            "sampling_seconds": sampled - started,
            **{f"{phase}_seconds": seconds for phase, seconds in rollouts.seconds.items()},
            "update_seconds": updated - sampled,
        }
        if "prior" in state.allocator:
            metrics["prior"] = state.allocator["prior"].tolist()
        allocator = self.allocator.update(state.allocator, questions, rollouts.tally)
        metrics["allocation_seconds"] += time.perf_counter() - updated
        metrics["seconds"] = time.perf_counter() - started
        return State(step, learner, allocator), metrics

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

    def _batch(self, prompts: Prompts, rollouts: Rollouts) -> Batch:
        rewards, outcome = rollouts.outcome, rollouts.outcome
        if margin := self.config.objective.overlong_tokens:
            rewards = outcome + overlong_penalty(rollouts.length, rollouts.tokens.shape[1], margin)
        rows = (rollouts.group_id, rollouts.tokens, rollouts.mask, rollouts.logprobs)
        batch = Batch(prompts, *rows, rewards, valid=~np.isnan(outcome))
        if self._oversampling is None:
            return batch
        trained = self._oversampling.trained(rollouts.group_id, outcome)
        return batch._replace(trained=trained).padded(self._oversampling.most_rollouts)

    def _check_sizes(self) -> None:
        config = self.config
        if config.run.eval_every and not self.held_out:
            raise InputError(
                "Data.source has too few questions to hold any out. "
                "Give a Data.eval_source, or set Run.eval_every = 0."
            )
        if len(self.training) < config.allocation.batch_size:
            logger.warning(
                "There are %d training questions for Allocation.batch_size = %d: batches will "
                "repeat some, as separate groups.",
                *(len(self.training), config.allocation.batch_size),
            )
