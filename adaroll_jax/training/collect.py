"""RL's source of rollouts: sample as the allocator says, and give the rewards their credit."""

import copy
import dataclasses
import logging

import jax
import numpy as np

from adaroll_jax.base.randomness import Stream, uniform_draws
from adaroll_jax.base.timing import Stopwatch
from adaroll_jax.config.allocation import name_of
from adaroll_jax.data.rollout import Rollout, stacked
from adaroll_jax.grpo.credit import Credit
from adaroll_jax.grpo.experience import Shapes
from adaroll_jax.grpo.update import Learnt
from adaroll_jax.inference.accuracy import mean_or_none
from adaroll_jax.rewards.protocol import TrainerState
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.runs.logs import Row
from adaroll_jax.sampling.sampler import Plan, Sampler
from adaroll_jax.tasks.task import Task
from adaroll_jax.training.epochs import Epochs
from adaroll_jax.training.metrics import check_allocators_names, rollout_metrics
from adaroll_jax.training.steps import Collected
from adaroll_jax.training.weight_sync import WeightSync
from adaroll_solver import Allocator, Feedback, Outcomes, TrainingSet
from adaroll_solver.allocation.adaroll import SolvedPolicy
from adaroll_solver.allocation.driver import AllocatorStep, initial_state
from adaroll_solver.allocation.protocol import OPENED, State

logger = logging.getLogger(__name__)


class Collector:
    """RL's `RolloutSource`. A group's first `min_group` rollouts count for `accuracy`."""

    def __init__(
        self,
        allocator: Allocator,
        sampler: Sampler,
        task: Task,
        credit: Credit,
        *,
        weight_sync: WeightSync,
        min_group: int,
        epochs: Epochs,
    ) -> None:
        self.allocator, self.sampler, self.task, self._credit = allocator, sampler, task, credit
        self._weight_sync, self._run = weight_sync, epochs.run
        self._min_group, self._has_warned = min_group, False
        if isinstance(allocator, SolvedPolicy):
            self._min_group = allocator.policy.min_group
        self.epochs, origin = epochs, epochs.origin
        self.questions = TrainingSet(
            len(task),
            epochs.run.seed,
            prompt_tokens=np.array(list(map(len, task.prompts))) - 1 - len(sampler.prompts.shared),
            rollout_tokens=max(sampler.settings.max_new_tokens / 2, 1),
            first_step=origin.rows_step,
            asked=origin.rows_asked,
        )
        self.initial_state = initial_state(allocator, self.questions)

    def collect(self, state: RunState) -> Collected:
        step, sampler, timed = state.step + 1, self.sampler, Stopwatch()
        with timed("allocation"):
            allocation = AllocatorStep(self.allocator, state.allocator, self.questions, step)
        strategy, tally = allocation.rule, allocation.tally
        plan = Plan(
            tally,
            allocation.choose,
            seed=(self._run.seed, Stream.TRAINING, step),
            cached_prompts=cached_prompts(strategy, sampler.engine.capacity),
            adaptive_budget=strategy.most_rollouts if strategy.is_adaptive else 0,
            in_flight=strategy.max_in_flight,
        )
        params = self._weight_sync.weights(state.learner, state.lagged_params)
        progress = TrainerState(state.step, self.epochs.last_step(state))
        sampled = sampler.sample(params, self.task, plan, progress)

        rollouts = sampled.rollouts
        outcomes = Outcomes(
            group_id=np.array([rollout.group for rollout in rollouts]),
            success=sampled.scores.success,
            reward=self._credit.rewards(rollouts),
            tokens=np.array([rollout.length for rollout in rollouts]),
            logprobs=stacked(rollouts, "logprobs", width=sampler.most_tokens),
            is_graded=sampled.scores.is_graded,
        )
        with timed("allocation"):  # the allocator may be a user's, so it gets copies
            allocator, feedback = allocation.finish(copy.deepcopy(outcomes))
        if feedback.baselines is None:  # its rewards may have shown that it is plain GRPO
            strategy = self.allocator.in_charge(allocator)
        if self.task.rewards.only_report:  # so every advantage is 0, whatever the grades
            learnt, feedback = _without_rewards(rollouts, feedback)
        else:
            learnt = rollouts
        if feedback.baselines is None and tally.sizes.max() == 1 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Every group is one rollout, and the allocator gives no baselines. An advantage "
                "that compares a group's rollouts is then 0, so the rewards may teach nothing."
            )
        shapes = Shapes(
            sampler.prompts, strategy.most_groups, strategy.most_rollouts, sampler.most_tokens
        )
        draws = uniform_draws(self._run.seed, Stream.SKIPPING, step, len(tally))
        experience = self._credit(learnt, feedback, draws, shapes)
        experience = experience._replace(schedule_count=self.epochs.schedule_count(state))

        fair = self._min_group if strategy.draws_evenly else 0
        metrics = {"step": step, "allocator": name_of(strategy)}
        metrics |= rollout_metrics(sampled, outcomes, tally, self.task.questions, fair)
        metrics |= {f"{k}_seconds": x + timed.seconds[k] for k, x in sampled.seconds.items()}
        if self.epochs.counts_opened:
            metrics["epoch"] = int(allocator[OPENED][0]) / len(self.task)
        check_allocators_names(metrics, feedback.metrics)
        metrics |= feedback.metrics
        if self.task.rewards.only_report:  # a row with no answer has not failed
            success = outcomes.success[~np.isnan(outcomes.success)]
            metrics |= {"accuracy": mean_or_none(success), "ungraded": 0}
        if not sampled.scores.tells_success:
            metrics["accuracy"] = None

        def measured(projections: jax.Array) -> State:
            scores = experience.scores(np.asarray(projections), len(rollouts))
            return allocation.measure(outcomes, scores)

        return Collected(experience, rollouts, allocator, metrics, measured)

    def metrics_of(self, learnt: Learnt) -> Row:
        return learnt.metrics


def _without_rewards(rollouts: list[Rollout], feedback: Feedback) -> tuple[list[Rollout], Feedback]:
    blank = [dataclasses.replace(x, reward=0.0, longest_reply=0) for x in rollouts]
    return blank, Feedback(baselines=np.zeros(len(rollouts)), metrics=feedback.metrics)


def cached_prompts(allocator: Allocator, slots: int) -> int:
    """An adaptive allocator comes back to a prompt: a fixed batch's, or one for each slot."""
    if not allocator.is_adaptive:
        return 1
    return min(max(allocator.batch_size, slots), allocator.most_groups)
