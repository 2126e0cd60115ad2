"""The figures that a run logs about its rollouts."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from adaroll_jax.agents.agent import HUNG, RAISED, SILENT
from adaroll_jax.base.errors import InputError
from adaroll_jax.data.question import Question
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.episodes.harness import COUNTED, UNFINISHED
from adaroll_jax.inference.accuracy import mean_or_none, reward_metrics
from adaroll_jax.rewards.scoring import Scores
from adaroll_jax.sampling.sampler import SampledBatch
from adaroll_solver import Outcomes, Tally
from adaroll_solver.allocation.recent import free_entropies

_LOGGED_LATER = {
    *("loss", "kl", "logprob_gap", "routing_gap", "trained_tokens", "clipped_tokens", "grad_norm"),
    *("constant_rewards", "learning_rate", "occupancy", "teacher_kl"),
    *("seconds", "sampling_seconds", "update_seconds", "compile_seconds", "tools_seconds"),
}


def rollout_metrics(
    sampled: SampledBatch, outcomes: Outcomes, tally: Tally, questions: list[Question], fair: int
) -> dict[str, Any]:
    """The first `fair` rollouts of each group were drawn whatever the outcomes before them."""
    rollouts, scores, asked = sampled.rollouts, sampled.scores, tally.sizes > 0
    levels = [questions[number].level for number in tally.questions[asked]]
    free_entropy, tokens = mean_or_none(free_entropies(outcomes)), int(outcomes.tokens.sum())
    logprobs = np.concatenate([x.logprobs[x.mask] for one in rollouts for x in one.sequences])
    is_fair = np.array([rollout.number < fair for rollout in rollouts])
    return {
        "group_sizes": tally.sizes[asked].tolist(),
        "successes": tally.successes[asked].tolist(),
        "failures": tally.failures[asked].tolist(),
        **({"levels": levels} if set(levels) != {None} else {}),
        **reward_metrics(scores),
        "accuracy": mean_or_none(scores.success[is_fair] == 1),  # an ungraded one has not passed
        "mixed_groups": mean_or_none(_differ(scores.reward, outcomes.group_id, len(tally))[asked]),
        "tokens": tokens,
        "completion_length": tokens / len(rollouts),
        # The mean of −log p over sampled tokens is an unbiased estimate, and costs nothing.
        "entropy": mean_or_none(-logprobs[np.isfinite(logprobs)]),
        "free_entropy": free_entropy and max(free_entropy, 0.0),
        "cut_off": sum(rollout.cut_off for rollout in rollouts) / len(rollouts),
        "ungraded": int(np.isnan(scores.reward).sum()),
        **_constant_rewards(scores),
        "grading_timeouts": int(scores.timed_out.sum()),
        **({"occupancy": tokens / sampled.slot_steps} if sampled.slot_steps else {}),
        **_episode_metrics(rollouts),
        "question_ids": tally.questions[asked].tolist(),  # each group's index in the training set
    }


def _differ(rewards: np.ndarray, group_id: np.ndarray, groups: int) -> np.ndarray:
    """[groups], among the graded rollouts, and in the precision that advantages have."""
    lowest, highest = np.full((2, groups), np.nan)
    np.fmin.at(lowest, group_id, rewards.astype(np.float32))
    np.fmax.at(highest, group_id, rewards.astype(np.float32))
    return lowest < highest


def _constant_rewards(scores: Scores) -> dict[str, dict[str, float]]:
    """The value of each reward that a grade depends on, if each gave just one, other than 0."""
    constant = {}
    for name in [scores.decided_by] if scores.decided_by else scores.parts:
        values = scores.parts[name][~scores.timed_out]
        values = np.unique(values[~np.isnan(values)])
        if len(values) > 1 or 0 in values:
            return {}
        if len(values):
            constant[name] = float(values[0])
    return {"constant_rewards": constant}


def _episode_metrics(rollouts: list[Rollout]) -> dict[str, Any]:
    if calls := [rollout.calls for rollout in rollouts if rollout.calls is not None]:
        failures = collections.Counter(x.failure for x in rollouts if x.failure)
        counts = {name: failures[name] for name in (RAISED, HUNG, SILENT, UNFINISHED)}
        return {"turns": sum(calls) / len(calls), "failed_agents": failures.total(), **counts}
    if not (replies := sum(turn.role == "assistant" for x in rollouts for turn in x.transcript)):
        return {}
    events = collections.Counter(event for rollout in rollouts for event in rollout.events)
    return {"turns": replies / len(rollouts), **{name: events[name] for name in COUNTED}}


def check_allocators_names(row: dict[str, Any], own: Mapping[str, Any]) -> None:
    """An allocator that chooses its questions may give a better estimate of `accuracy`."""
    if taken := sorted((row.keys() | _LOGGED_LATER) & own.keys() - {"accuracy"}):
        raise InputError(
            f"The allocator's metric {taken[0]!r} has a name that the log already uses"
        )
