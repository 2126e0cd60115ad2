"""What went wrong in a run, in words. Each check reads the logs and gives any findings.

The thresholds are rules of thumb, so each finding quotes the figures that it rests on.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from adaroll_jax.base.progress import CUT_OFF_WARNING
from adaroll_jax.study.run_log import RunLog

LEAST_STEPS = 10  # before a trend means anything
COLLAPSED, EXPLODED = 0.2, 2.0  # entropy at the end, over entropy at the start
FALLEN = 1 / 3  # the same, which counts as a collapse if it bought no accuracy
MASTERED = 0.9  # the pass@1 above which low entropy and no gain are to be expected
LEAST_CHANGE = 0.03  # in pass@1, however many rollouts measured it
UNMOVED = 0.01  # of the held-out reward
MANY = 0.2  # a share of tokens, of rollouts or of steps
SPIKE = 10  # times the median gradient norm
WIDE_LOGPROB_GAP = 0.1  # nats
MANY_ATTEMPTS = 32  # a question whose pass rate is 0.1 fails as many 3% of the time
TOOL_FAILURES = {
    "malformed_calls": ("Many tool calls are malformed", "Show the format in the prompt"),
    "unknown_tools": ("Many calls name an unknown tool", "Name the tools in the prompt"),
    "tool_errors": ("Tools often raise errors", "Check what arguments the model passes"),
    "tool_timeouts": ("Tools often time out", "Give them longer, or make them faster"),
}


class Finding(NamedTuple):
    """A title that is the same for every run, and then the evidence and what to try."""

    title: str
    text: str


def findings(run: RunLog) -> list[Finding]:
    """Likely causes come before their symptoms."""
    checks = (
        _logs,
        _grades,
        _entropy,
        _signal,
        _updates,
        _movement,
        _lengths,
        _tools,
        _rewards,
        _held_out,
        _unsolved,
    )
    return [finding for check in checks for finding in check(run)]


def findings_of_arm(runs: Sequence[RunLog]) -> list[dict[str, Any]]:
    """Each finding once, with the seeds that have it, and the text of the first of them."""
    found: dict[str, dict[str, Any]] = {}
    for run in runs:
        for title, text in findings(run):
            found.setdefault(title, {"title": title, "seeds": [], "text": text})
            found[title]["seeds"].append(run.seed)
    return list(found.values())


def _logs(run: RunLog) -> Iterator[Finding]:
    if run.gap:
        yield Finding(
            "The log has a gap",
            f"metrics.jsonl lacks steps {run.gap}. Each is taken to have cost as much as most.",
        )
    if not (run.has_pass_rates or run.is_judged_by_teacher):
        yield Finding(
            "The run is judged by its reward",
            "No reward is known to tell success from failure, so there is no pass@k. If one "
            "reaches 1 just when a response is right, name it in Data.success.",
        )


def _grades(run: RunLog) -> Iterator[Finding]:
    if (share := _late_per_rollout(run, "ungraded")) > MANY:
        yield Finding(
            "Many rollouts have no reward",
            f"In the last steps, {share:.0%} of rollouts were ungraded, and so taught nothing. "
            "Their reward returned None.",
        )
    if (share := _late_per_rollout(run, "grading_timeouts")) > MANY:
        yield Finding(
            "Grading often times out",
            f"In the last steps, {share:.0%} of rollouts passed the deadline. Raise "
            "Data.reward_seconds for your own rewards, or Data.grading_seconds for the grader.",
        )


def _entropy(run: RunLog) -> Iterator[Finding]:
    steps, values = run.series("entropy")
    if len(values) < LEAST_STEPS:
        return
    # Entropy can collapse within a few steps, so its start is not a tenth of the run.
    first, last = values[:3].mean(), _late(values)
    accuracy = run.evaluations[-1].get("pass@1") if run.evaluations else _ends(run, "accuracy")[1]
    low = first * (COLLAPSED if len(run.evaluations) < 2 or _has_gained(run) else FALLEN)
    if last < low and not (accuracy or 0) > MASTERED:
        since = steps[np.argmax(values < low)]
        final, gap = run.evaluations[-1] if run.evaluations else {}, ""
        if final.get("pass@8") is not None:
            gap = f" Held-out pass@8 is {final['pass@8']:.3f}, and pass@1 is {accuracy:.3f}."
        yield Finding(
            "Entropy collapsed",
            f"It fell from {first:.3g} to {last:.2g} nats a token, and first passed below "
            f"{low:.2g} at step {since}. The model gives nearly the same response each time, "
            f"so it seldom finds a right answer that it does not already give.{gap} Lower "
            "Optimizer.learning_rate, or raise Objective.kl or Sampling.temperature.",
        )
    elif last > max(EXPLODED * first, first + 0.5):
        yield Finding(
            "Entropy exploded",
            f"It rose from {first:.3g} to {last:.3g} nats a token, which often means that the "
            "responses have become noise. Read the rollouts, and lower Optimizer.learning_rate.",
        )


def _signal(run: RunLog) -> Iterator[Finding]:
    if len(run.metrics) < LEAST_STEPS or run.settings.get("Teacher.source"):
        return
    if run.has_pass_rates and not any(any(row["successes"]) for row in run.metrics):
        yield Finding(
            "No rollout has succeeded",
            "The reward that defines success never reached 1, so the allocator and pass@k have "
            "nothing to go on. Compare the rollouts with the answers, or use easier questions.",
        )
        return
    norms = run.series("grad_norm")[1]
    if len(norms) >= LEAST_STEPS and (idle := _late(norms == 0)) > 0.5:
        solved = _late_per_rollout(run, "successes")
        at_first = run.series("successes", per_rollout=True)[1][0]
        if solved > MASTERED:
            cause = "the questions are too easy"
        elif at_first - solved > MANY:
            cause = f"training has undone the {at_first:.0%} of the first step"
        else:
            cause = "the questions are too hard, or the responses too alike"
        diagnosis = f" {solved:.0%} of rollouts succeeded, so {cause}." * run.has_pass_rates
        yield Finding(
            "Most steps have no gradient",
            f"{idle:.0%} of the last steps had none, since no rollout did better or worse than "
            f"its baseline.{diagnosis}",
        )


def _updates(run: RunLog) -> Iterator[Finding]:
    if skipped := [row["step"] for row in run.metrics if row.get("grad_norm", 0) is None]:
        yield Finding(
            "Some gradients were not finite",
            f"The update was skipped in {len(skipped)} of {len(run.metrics)} steps, first at step "
            f"{skipped[0]}. Lower Optimizer.learning_rate, and check any objective of your own.",
        )
    steps, norms = run.series("grad_norm")
    usual = np.median(norms[norms > 0]) if np.count_nonzero(norms) >= LEAST_STEPS else math.inf
    if (spikes := np.count_nonzero(norms > SPIKE * usual)) > 0:
        yield Finding(
            "The gradient norm spiked",
            f"In {spikes} of {len(run.metrics)} steps it passed {SPIKE} times its median of "
            f"{usual:.3g}, and at step {steps[norms.argmax()]} it reached {norms.max():.3g}. If "
            "accuracy fell there, lower Optimizer.learning_rate or Optimizer.max_grad_norm.",
        )
    if (clipped := _ends(run, "clipped_tokens")[1]) > MANY:
        yield Finding(
            "Many tokens are clipped",
            f"In the last steps, {clipped:.0%} of trained tokens had their ratio clipped. The "
            "model moves far within one batch: lower Optimizer.learning_rate, Optimizer.updates "
            "or Optimizer.minibatches.",
        )
    if (gap := _ends(run, "logprob_gap")[1]) > WIDE_LOGPROB_GAP:
        yield Finding(
            "Sampling and training disagree",
            f"In the last steps, their log-probabilities of a token differed by {gap:.2f} nats on "
            "average, which biases the gradient. Try float32 for Model.dtype.",
        )


def _movement(run: RunLog) -> Iterator[Finding]:
    """Every evaluation draws the same random numbers, so only a change of weights changes one."""
    if len(run.evaluations) < 2 or not run.series("grad_norm")[1].any():
        return
    first, last = run.evaluations[0], run.evaluations[-1]
    before, after = (
        [x["response"] for x in run.samples if x["step"] == row["step"]] for row in (first, last)
    )
    rewards = [row.get("reward") or 0 for row in (first, last)]
    if (
        before
        and before == after
        and math.isclose(*rewards, rel_tol=UNMOVED)
        and (last.get("pass@1") or 0) < MASTERED
    ):
        yield Finding(
            "The policy has not moved",
            f"At step {last['step']} the model gives the same sample responses as at step "
            f"{first['step']}, and its held-out reward is within {UNMOVED:.0%}. Raise "
            f"Optimizer.learning_rate from {run.settings['Optimizer.learning_rate']}.",
        )


def _lengths(run: RunLog) -> Iterator[Finding]:
    before, cut_off = _ends(run, "cut_off")
    if cut_off >= CUT_OFF_WARNING:
        advice = (
            f"It was {before:.0%} at first, so read the rollouts: the model may have forgotten "
            "how to stop."
            if before < CUT_OFF_WARNING / 2 and len(run.metrics) >= LEAST_STEPS
            else "Raise it, or set Sampling.stop."
        )
        yield Finding(
            "Many responses are cut off",
            f"In the last steps, {cut_off:.0%} of rollouts reached Sampling.max_new_tokens, which "
            f"makes their questions look harder than they are. {advice}",
        )
    first, last = _ends(run, "completion_length")
    if len(run.metrics) >= LEAST_STEPS and (last > 2 * first or last < first / 2):
        yield Finding(
            "Responses grew much longer" if last > first else "Responses grew much shorter",
            f"Their mean length went from {first:.1f} to {last:.1f} tokens. Read the last "
            "rollouts, to see whether the model "
            + ("repeats itself." if last > first else "guesses."),
        )


def _tools(run: RunLog) -> Iterator[Finding]:
    for name, (title, remedy) in TOOL_FAILURES.items():
        if (rate := _late_per_rollout(run, name)) > MANY:
            yield Finding(title, f"The last steps had {rate:.2f} such calls a rollout. {remedy}.")
    if (share := _late_per_rollout(run, "unfinished_episodes")) > MANY:
        yield Finding(
            "Many episodes are unfinished",
            f"In the last steps, {share:.0%} of episodes met Sampling.max_turns, or passed "
            "Sampling.max_episode_tokens, as a long result from a tool can make them.",
        )
    if (share := _late_per_rollout(run, "failed_agents")) > MANY:
        yield Finding(
            "Many agents fail",
            f"In the last steps, {share:.0%} of the agents raised, hung, passed a limit or made no "
            "call, and so got the lowest reward. metrics.jsonl counts each cause.",
        )
    calls = run.series("tool_calls", per_rollout=True)[1]
    if len(calls) >= LEAST_STEPS and _early(calls) > MANY and _late(calls) < _early(calls) / 10:
        yield Finding(
            "The model stopped calling tools",
            f"Calls fell from {_early(calls):.2f} to {_late(calls):.2f} a rollout. Check that a "
            "rollout that uses a tool can earn more than one that does not.",
        )


def _rewards(run: RunLog) -> Iterator[Finding]:
    """One reward is climbed while success stands still."""
    if len(run.reward_names) < 2 or len(run.evaluations) < 2 or not run.has_pass_rates:
        return
    first, last = run.evaluations[0], run.evaluations[-1]
    for name in [] if _has_gained(run) else run.reward_names:
        reward = name.removeprefix("rewards/")
        if reward != run.deciding and run.weight(reward) > 0 and _rose(run, name):
            before, after = _ends(run, name)
            yield Finding(
                "A reward rose while success did not",
                f"In training, {name} went from {before:.3g} to {after:.3g}, while held-out pass@1 "
                f"went from {first['pass@1']:.3f} to {last['pass@1']:.3f}. The model may be "
                "gaming that reward: read the rollouts, and lower its weight.",
            )
            return


def _held_out(run: RunLog) -> Iterator[Finding]:
    if len(run.evaluations) < 2 or len(run.metrics) < LEAST_STEPS or not run.has_pass_rates:
        return
    first, last = run.evaluations[0], run.evaluations[-1]
    best = max(run.evaluations, key=lambda row: row["pass@1"])
    start, peak, end = first["pass@1"], best["pass@1"], last["pass@1"]
    learnt = _has_gained(run) or (run.has_graded_reward and _rose(run, "reward"))
    if peak - end > _noise(run, peak, end):
        yield Finding(
            "Held-out accuracy fell",
            f"pass@1 was {peak:.3f} at step {best['step']}, and is {end:.3f} at step "
            f"{last['step']}. Try a lower Optimizer.learning_rate."
            + " Run.keep_best keeps the best checkpoint."
            * (best is not first),
        )
    elif not learnt and end <= MASTERED:
        yield Finding(
            "Held-out accuracy has not risen",
            f"pass@1 went from {start:.3f} to {end:.3f} in {last['step']} steps, which is within "
            "the evaluation's noise. If no other finding explains it, train for longer or tune "
            "Optimizer.learning_rate.",
        )
    before, after = _ends(run, "accuracy")
    if after - end > MANY and (after - before) - (end - start) > MANY:
        yield Finding(
            "The model is memorising its questions",
            f"Training accuracy went from {before:.2f} to {after:.2f}, and held-out pass@1 from "
            f"{start:.2f} to {end:.2f}. Add questions, or stop sooner.",
        )


def _unsolved(run: RunLog) -> Iterator[Finding]:
    """Where most questions are unsolved, the model is the likelier cause."""
    record = run.never_solved if run.has_pass_rates else None
    if record and record["questions"] and record["count"] < MANY * record["asked"]:
        most = record["questions"][0]
        if most["attempts"] >= MANY_ATTEMPTS:
            yield Finding(
                "A few questions are never solved",
                f"{record['count']:,} of the {record['asked']:,} questions asked have no success. "
                f"The most tried, {most['origin']}, failed {most['attempts']} times. Check their "
                "answers, since a wrong one can never be matched.",
            )


def _early(values: np.ndarray) -> float:
    """The mean of the first tenth. With no values it is NaN, which fails every comparison."""
    return float(values[: math.ceil(len(values) / 10)].mean()) if len(values) else math.nan


def _late(values: np.ndarray) -> float:
    return _early(values[::-1])


def _ends(run: RunLog, name: str) -> tuple[float, float]:
    values = run.series(name)[1]
    return _early(values), _late(values)


def _late_per_rollout(run: RunLog, name: str) -> float:
    return _late(run.series(name, per_rollout=True)[1])


def _rose(run: RunLog, name: str) -> bool:
    """By more than three times its noise from step to step, which suits a reward of any scale."""
    values = run.series(name)[1]
    if len(values) < LEAST_STEPS:
        return False
    return _late(values) - _early(values) > 3 * np.diff(values).std() / math.sqrt(2)


def _has_gained(run: RunLog) -> bool:
    """Whether held-out pass@1 has risen by more than its noise, or else the reward has."""
    if not run.has_pass_rates:
        return _rose(run, "reward")
    start, end = (run.evaluations[at]["pass@1"] for at in (0, -1))
    return end - start > _noise(run, start, end)


def _noise(run: RunLog, one: float, other: float) -> float:
    """Three standard errors, at most, of the difference between two evaluations' pass@1."""
    rollouts = run.evaluated_rollouts or math.inf
    return max(3 * math.sqrt((one * (1 - one) + other * (1 - other)) / rollouts), LEAST_CHANGE)
