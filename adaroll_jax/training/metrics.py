"""The figures that a run logs about its rollouts."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.data.question import Question
from adaroll_jax.episodes.rules import COUNTED
from adaroll_jax.inference.accuracy import mean_or_none, reward_metrics
from adaroll_jax.rewards.scoring import Scores
from adaroll_jax.sampling.engine import History
from adaroll_jax.sampling.scheduler import Rollouts
from adaroll_solver import Outcomes
from adaroll_solver.allocation.recent import free_entropies

_LOGGED_LATER = {
    *("loss", "kl", "logprob_gap", "routing_gap", "trained_tokens", "clipped_tokens", "grad_norm"),
    *(
        "constant_rewards",
        "learning_rate",
        "seconds",
        "update_seconds",
        "compile_seconds",
        "tools_seconds",
    ),
}


def rollout_metrics(
    rollouts: Rollouts, questions: list[Question], fair_rollouts: int
) -> dict[str, Any]:
    """The first `fair_rollouts` of each group were drawn whatever the outcomes before them."""
    tally, outcome = rollouts.tally, rollouts.scores.success
    asked, fair = tally.sizes > 0, rollouts.number < fair_rollouts
    levels = [questions[number].level for number in tally.questions[asked]]
    columns = (rollouts.group_id, outcome, rollouts.scores.reward, rollouts.length)
    free_entropy = mean_or_none(free_entropies(Outcomes(*columns, rollouts.logprobs)))
    return {
        "group_sizes": tally.sizes[asked].tolist(),
        "successes": tally.successes[asked].tolist(),
        "failures": tally.failures[asked].tolist(),
        **({"levels": levels} if set(levels) != {None} else {}),
        **reward_metrics(rollouts.scores),
        "accuracy": mean_or_none(outcome[fair] == 1),  # an ungraded rollout has not passed
        "mixed_groups": mean_or_none(_rewards_differ(rollouts)[asked]),
        "tokens": int(rollouts.length.sum()),
        "completion_length": float(rollouts.length.mean()),
        # The mean of −log p over sampled tokens is an unbiased estimate, and costs nothing.
        "entropy": mean_or_none(-rollouts.logprobs[rollouts.mask & np.isfinite(rollouts.logprobs)]),
        "free_entropy": free_entropy and max(free_entropy, 0.0),
        "cut_off": mean_or_none(~rollouts.stopped),
        "ungraded": int(np.isnan(rollouts.scores.reward).sum()),
        **_constant_rewards(rollouts.scores),
        "grading_timeouts": int(rollouts.scores.timed_out.sum()),
        "occupancy": int(rollouts.length.sum()) / rollouts.slot_steps,
        **episode_metrics(rollouts.histories),
        "question_ids": tally.questions[asked].tolist(),  # each group's index in the training set
    }


def _rewards_differ(rollouts: Rollouts) -> np.ndarray:
    """[groups], among the graded rollouts, and in the precision that advantages have."""
    rewards = rollouts.scores.reward.astype(np.float32)
    lowest, highest = np.full((2, len(rollouts.tally)), np.nan)
    np.fmin.at(lowest, rollouts.group_id, rewards)
    np.fmax.at(highest, rollouts.group_id, rewards)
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


def episode_metrics(histories: Sequence[History]) -> dict[str, Any]:
    if not histories:
        return {}
    events = collections.Counter(event for x in histories for event in x.events)
    replies = sum(turn.role == "assistant" for x in histories for turn in x.transcript)
    return {
        "turns": replies / len(histories),
        "unfinished_episodes": sum(x.unfinished for x in histories),
        **{name: events[name] for name in COUNTED},
    }


def check_allocators_names(row: dict[str, Any], own: Mapping[str, Any]) -> None:
    """An allocator that chooses its questions may give a better estimate of `accuracy`."""
    if taken := sorted((row.keys() | _LOGGED_LATER) & own.keys() - {"accuracy"}):
        raise InputError(
            f"The allocator's metric {taken[0]!r} has a name that the log already uses"
        )
