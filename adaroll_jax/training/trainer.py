"""The parts of a run, joined: one training step, and one evaluation."""

import logging
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from adaroll_jax.allocation.protocol import AllocatorState
from adaroll_jax.allocation.uniform import fill_evenly
from adaroll_jax.checks import InputError
from adaroll_jax.grpo.loss import Batch
from adaroll_jax.grpo.update import Learner, Update
from adaroll_jax.model.network import Params
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import Prompts
from adaroll_jax.sampling.rollouts import Rollouts
from adaroll_jax.sampling.sampler import Choose, Sampler
from adaroll_jax.tasks.reward import load_verifier
from adaroll_jax.tasks.splits import split_questions
from adaroll_jax.tasks.task import Task
from adaroll_jax.training.base_model import open_model
from adaroll_jax.training.config import Config
from adaroll_jax.training.mesh import make_mesh
from adaroll_jax.training.metrics import evaluation_metrics, rollout_metrics
from adaroll_jax.training.progress import Progress
from adaroll_jax.training.randomness import Stream, batch_at, sampling_key
from adaroll_jax.training.warm_start import warm_start

logger = logging.getLogger(__name__)


class State(NamedTuple):
    """All that a run carries forwards. Its data position and randomness follow from `step`."""

    step: int
    learner: Learner
    allocator: AllocatorState


class Trainer:
    """Making one reads and checks every input, and writes nothing."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.allocator = config.allocation.allocator()
        training, held_out = split_questions(config.data)
        self.verifier = load_verifier(config.data.reward, training + held_out)
        self.model = open_model(config.model, make_mesh(config.mesh), config.run.seed)
        network, tokenizer, sampling = self.model.network, self.model.tokenizer, config.sampling
        self.training = Task.encode(training, tokenizer, config.data)
        self.held_out = Task.encode(held_out, tokenizer, config.data)
        self.longest_prompt = max(map(len, self.training.prompts + self.held_out.prompts))
        self._check_sizes()

        distribution = TokenDistribution(tokenizer.vocab_size, sampling.temperature, sampling.top_p)
        self.sampler = Sampler(
            network,
            distribution,
            tokenizer.stop_ids,
            slots=min(sampling.slots, self.allocator.max_in_flight),
            max_new_tokens=sampling.max_new_tokens,
            decode_steps=sampling.decode_steps,
        )
        self.update = Update(network, distribution, config.objective, config.optimizer)

    def initial_state(self, progress: Progress) -> State:
        params, settings = self.model.load_params(), self.config.warm_start
        if settings.steps:
            seed = self.config.run.seed
            params = warm_start(self.model, params, self.training, settings, seed, progress)
        return State(0, self.update.init(params), self.allocator.init(len(self.training)))

    def state_shapes(self) -> State:
        """What a checkpoint is restored into."""
        return State(0, self.update.learner_shapes, self.allocator.init(len(self.training)))

    def step(self, state: State) -> tuple[State, dict[str, Any]]:
        """Samples N rollouts as the allocator says, and makes one update from them."""
        started = time.perf_counter()
        step, seed, allocation = state.step + 1, self.config.run.seed, self.config.allocation
        questions = batch_at(seed, Stream.TRAINING, step, allocation.batch_size, len(self.training))
        prompts, rollouts = self._sample(
            state.learner.params,
            self.training.select(questions),
            sampling_key(seed, Stream.TRAINING, step),
            partial(self.allocator.choose, state.allocator, questions),
        )
        sampled = time.perf_counter()

        batch = Batch(
            prompts=prompts,
            group_id=rollouts.group_id,
            tokens=rollouts.tokens,
            mask=rollouts.mask,
            logprobs=rollouts.logprobs,
            rewards=rollouts.outcome,
            valid=~np.isnan(rollouts.outcome),
        )
        learner, losses = self.update.step(state.learner, batch)
        metrics = {
            "step": step,
            **rollout_metrics(rollouts, allocation.min_group),
            **{name: float(x) if math.isfinite(x) else None for name, x in losses.items()},
            "sampling_seconds": sampled - started,
        }
        if "prior" in state.allocator:
            metrics["prior"] = state.allocator["prior"].tolist()
        allocator = self.allocator.update(state.allocator, questions, rollouts.tally)
        metrics["seconds"] = time.perf_counter() - started
        return State(step, learner, allocator), metrics

    def evaluate(self, state: State, progress: Progress) -> dict[str, Any]:
        """pass@k on the held-out questions. Each evaluation of a run uses the same random keys."""
        run, size, total = self.config.run, self.config.allocation.batch_size, len(self.held_out)
        outcomes = []
        for start in progress.track("Evaluation", range(0, total, size)):
            task = self.held_out.select(range(start, min(start + size, total)))
            # The last batch's padding gets no rollouts.
            wanted = np.where(np.arange(size) < len(task), run.eval_samples, 0)
            key = sampling_key(run.seed, Stream.EVALUATION, start)
            choose = partial(fill_evenly, group_size=wanted)
            _, rollouts = self._sample(state.learner.params, task, key, choose)
            outcomes.append(rollouts.outcome.reshape(len(task), run.eval_samples))
        metrics = evaluation_metrics(self.held_out.questions, np.concatenate(outcomes))
        return {"step": state.step, **metrics}

    def _sample(
        self, params: Params, task: Task, key: jax.Array, choose: Choose
    ) -> tuple[Prompts, Rollouts]:
        def grade(question: int, completion: Sequence[int]) -> float:
            response = self.model.tokenizer.decode_reply(completion)
            return self.verifier(response, task.questions[question].answer)

        prompts = Prompts.pad(task.prompts, self.config.allocation.batch_size, self.longest_prompt)
        return prompts, self.sampler.sample(params, prompts, key, choose, grade)

    def _check_sizes(self) -> None:
        config, positions = self.config, self.model.network.shape.max_positions
        if self.longest_prompt + config.sampling.max_new_tokens > positions:
            raise InputError(
                f"the longest prompt ({self.longest_prompt} tokens) and Sampling.max_new_tokens = "
                f"{config.sampling.max_new_tokens} pass the model's {positions} positions. "
                "Lower that, or Data.max_prompt_tokens."
            )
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
