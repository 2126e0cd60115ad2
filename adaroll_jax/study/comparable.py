"""Whether two runs' held-out figures measure the same thing, so that they can be compared."""

from collections.abc import Mapping
from typing import Any

from adaroll_jax.base.migrations import current_name
from adaroll_jax.rewards.protocol import ENVIRONMENT
from adaroll_jax.runs.folder import SCORING
from adaroll_jax.study.run_log import RunLog

GRADER = "adaroll_jax.rewards.maths:grade"


def why_incomparable(runs: list[RunLog], baseline: list[RunLog], figure: str) -> str | None:
    """What keeps `figure` from being compared with the baseline's, in words; None if nothing."""
    every, first = [*runs, *baseline], baseline[0]
    if any(_has_other_questions(run, first) for run in every):
        return "its held-out questions or their answers differ"
    if figure == "reward":
        if any(_weighted_rewards(run) != _weighted_rewards(first) for run in every):
            return "its rewards or their weights differ"
    elif not runs[0].has_pass_rates or any(_success(run) != _success(first) for run in every):
        return "its rule for success differs"
    return None


def _has_other_questions(run: RunLog, other: RunLog) -> bool:
    """By whatever both logs say. Earlier releases logged no digests, but a few of the questions."""
    own, theirs = _held_out(run), _held_out(other)
    return any(own[name] != theirs[name] for name in own.keys() & theirs.keys())


def _held_out(run: RunLog) -> dict[Any, Any]:
    last = run.evaluations[-1]
    known = {"count": last.get("questions"), **last.get("digests", {})}
    first = [(x["step"], x.get("set")) for x in run.samples[:1]]
    for at, sample in enumerate(x for x in run.samples if (x["step"], x.get("set")) in first):
        known |= {(name, at): sample[name] for name in ("question", "answer")}
    return {name: x for name, x in known.items() if x}


def _success(run: RunLog) -> tuple[Any, ...]:
    """The reward that decides, and the environment that it is earned in."""
    rewards = _rewards(run)
    deciding = rewards[run.deciding] if run.deciding in rewards else sorted(rewards.values())[0]
    return deciding, rewards.get(ENVIRONMENT)


def _weighted_rewards(run: RunLog) -> list[tuple[str, float]]:
    weighted = ((reward, run.weight(name)) for name, reward in _rewards(run).items())
    return sorted(pair for pair in weighted if pair[1])


def _rewards(run: RunLog) -> dict[str, str]:
    """What each reward is, by its name in the run."""
    rewards = {
        role.removeprefix("rewards/"): _identity(x)
        for role, x in run.objects.items()
        if role.startswith(SCORING)
    }
    # The default is not recorded, and the first release recorded only the setting.
    rewards = rewards or {run.deciding or "": str(run.settings.get("Data.reward") or GRADER)}
    strict = " strict" * bool(run.settings.get("Data.strict_grading"))
    return {name: current_name(x) + strict * (x == GRADER) for name, x in rewards.items()}


def _identity(described: Mapping[str, Any]) -> str:
    """A function's module, name and bound arguments.

    Its fingerprint changes with any edit to its file, so that counts only for a lambda or a
    closure, whose name says nothing.
    """
    name = described["name"]
    return name + described.get("arguments", "") + described["fingerprint"] * ("<" in name)
