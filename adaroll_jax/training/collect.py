"""The first half of a step: sample as the allocator says, and turn the rewards into experience."""

import logging
import time
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from adaroll_jax.base.randomness import Stream, sampling_key, uniform_draws
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.config.allocation import Allocation, name_of
from adaroll_jax.config.settings import Run
from adaroll_jax.data.task import Task
from adaroll_jax.grpo.advantage import Advantage, advantages
from adaroll_jax.grpo.experience import Experience, Rewarded, assign_credit, overlong_penalty
from adaroll_jax.grpo.settings import Objective
from adaroll_jax.model.network import Network, Params
from adaroll_jax.rewards.protocol import TrainerState
from adaroll_jax.sampling.sampler import Sampler
from adaroll_jax.sampling.scheduler import Rollouts
from adaroll_jax.training.metrics import check_allocators_names, rollout_metrics
from adaroll_jax.training.origin import Origin
from adaroll_solver import Allocator, Feedback, Outcomes, TrainingSet
from adaroll_solver.allocation.driver import AllocatorStep, initial_state
from adaroll_solver.allocation.protocol import State

logger = logging.getLogger(__name__)


class Collected(NamedTuple):
    """What `collect` gives. Only the experience goes on to the update."""

    experience: Experience
    allocator: State  # for the next step
    rollouts: Rollouts
    metrics: dict[str, Any]


class Collector:
    """Collects the steps of one task. `advantage` replaces the objective's."""

    def __init__(
        self,
        allocator: Allocator,
        sampler: Sampler,
        task: Task,
        network: Network,
        *,
        run: Run,
        allocation: Allocation,
        objective: Objective,
        advantage: Advantage | None,
        reuse: Reuse,
        origin: Origin,
    ) -> None:
        self.allocator, self.sampler, self.task = allocator, sampler, task
        self._run, self._allocation, self._objective = run, allocation, objective
        self._advantage, self._prompts = advantage, sampler.prompts(task)
        self.questions = TrainingSet(
            len(task),
            run.seed,
            prompt_tokens=np.array([len(x) - 1 - self._prompts.shared for x in task.prompts]),
            rollout_tokens=max(sampler.settings.max_new_tokens / 2, 1),
            first_step=origin.rows_step,
            asked=origin.rows_asked,
        )
        self.initial_state = initial_state(allocator, self.questions)
        # A user's function may have changed since an earlier run, so its program is not shared.
        reuse = Reuse() if advantage or ":" in objective.advantage else reuse
        self._assign_credit = reuse.made(_jitted_credit, network, objective, advantage)

    def collect(self, weights: Params, state: State, step: int) -> Collected:
        """Samples the rollouts of step `step`, counted from 1. It changes none of its arguments."""
        started, timed = time.perf_counter(), Stopwatch()
        with timed("allocation"):
            allocation = AllocatorStep(self.allocator, state, self.questions, step)
        rule = allocation.rule
        rollouts = self.sampler.sample(
            weights,
            self.task,
            sampling_key(self._run.seed, Stream.TRAINING, step),
            allocation.tally,
            allocation.choose,
            state=TrainerState(step - 1, self._run.steps or 1),
            room=self.sampler.settings.prompt_room(rule),
            adaptive_budget=rule.most_rollouts if rule.is_adaptive else 0,
            in_flight=rule.max_in_flight,
        )
        rewards = self._with_penalty(rollouts)
        columns = (rollouts.group_id, rollouts.scores.success, rewards, rollouts.length)
        with timed("allocation"):  # the allocator may be a user's, so it gets copies
            state, feedback = allocation.finish(
                Outcomes(*map(np.array, (*columns, rollouts.logprobs)))
            )
        experience = self._experience(rollouts, rewards, feedback, rule)

        metrics = {"step": step, "allocator": name_of(rule)}
        if name_of(rule) == "adaroll" and self._allocation.why_adaroll:
            metrics["allocator_reason"] = self._allocation.why_adaroll
        fair = self._allocation.min_group if rule.draws_evenly else 0
        metrics |= rollout_metrics(rollouts, self.task.questions, fair)
        metrics["sampling_seconds"] = time.perf_counter() - started
        metrics |= {f"{k}_seconds": x + timed.seconds[k] for k, x in rollouts.seconds.items()}
        check_allocators_names(metrics, feedback.metrics)
        metrics |= feedback.metrics
        if not rollouts.scores.tells_success:
            metrics["accuracy"] = None
        return Collected(experience, state, rollouts, metrics)

    def _experience(
        self, rollouts: Rollouts, rewards: np.ndarray, feedback: Feedback, rule: Allocator
    ) -> Experience:
        """In the shapes of the rule's largest step, so that every step shares its programs."""

        def pad(x: np.ndarray, value: float = 0) -> np.ndarray:
            more = [(0, rule.most_rollouts - len(x))] + [(0, 0)] * (x.ndim - 1)
            return np.pad(x, more, constant_values=value)

        tally, group_id, weights = rollouts.tally, rollouts.group_id, feedback.weights
        if feedback.baselines is None:
            self._check_groups(rollouts)
        if feedback.usual_tokens and self._objective.name == "grpo":
            # This cancels the objective's division by each rollout's own length.
            weights = rollouts.length / feedback.usual_tokens * (1 if weights is None else weights)
        if self._objective.mask_cut_off:
            weights = rollouts.stopped * (1.0 if weights is None else weights)
        # A group shares its draw, so that skipping often spares its prompt too.
        draws = uniform_draws(self._run.seed, Stream.SKIPPING, tally.step, len(tally))[group_id]
        rewarded = Rewarded(group_id, rewards, weights, feedback.baselines, draws, feedback.chances)
        rewarded = jax.tree.map(pad, rewarded)._replace(rewards=pad(rewards, np.nan))
        advantage, weight = jax.device_get(self._assign_credit(rewarded, rule.most_groups))
        return Experience(
            prompts=self._prompts.padded(tally.questions, rule.most_groups),
            group_id=pad(group_id),
            tokens=pad(rollouts.tokens),
            mask=pad(rollouts.mask),
            logprobs=pad(rollouts.logprobs),
            advantages=advantage,
            weights=weight,
            sampled_at=max(tally.step - 1 - self._run.lag, 0),
            routes=jax.tree.map(pad, rollouts.routes),
        )

    def _with_penalty(self, rollouts: Rollouts) -> np.ndarray:
        """The rewards, with the objective's penalty on length."""
        limit, margin = self.sampler.settings.max_new_tokens, self._objective.overlong_tokens
        longest = np.array([x.longest_reply for x in rollouts.histories] or rollouts.length)
        return rollouts.scores.reward + overlong_penalty(longest, limit, margin)

    def _check_groups(self, rollouts: Rollouts) -> None:
        tally, kind = rollouts.tally, self._advantage or self._objective.advantage_name
        if tally.step == 1 and tally.sizes.max() == 1:
            logger.warning(
                "Every group is one rollout, and the allocator gives no baselines. An advantage "
                "that compares a group's rollouts is then 0, so nothing may be learnt."
            )
        rewards = rollouts.scores.reward
        if kind == "multi_scale" and len(np.unique(rewards[~np.isnan(rewards)])) > 2:
            advantages(rewards, rollouts.group_id, len(tally), kind)  # under jit it cannot refuse


def _jitted_credit(network: Network, objective: Objective, own: Advantage | None) -> Any:
    credit = partial(assign_credit, objective=objective, own=own)
    return jax.jit(credit, static_argnums=1, compiler_options=network.compiler_options)
