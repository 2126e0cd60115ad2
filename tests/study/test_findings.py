"""Each fault is put into a made-up healthy run, and must be the only one that is found."""

import html

import numpy as np
import pytest

from adaroll_jax import Config
from adaroll_jax.study.findings import findings, findings_of_arm
from adaroll_jax.study.report import render_report
from adaroll_jax.study.run_log import RunLog

STEPS = 50
TOOLS = {"turns": 2, "tool_calls": 32, "malformed_calls": 1, "unknown_tools": 0, "tool_errors": 1}


def ramp(first, last):
    return np.linspace(first, last, STEPS).tolist()


def made_up(held_out=(0.3, 0.5, 0.6), seed=0, unsolved=None, **changes):
    """A figure is a constant, or a list with a value for each step."""
    noise = np.random.default_rng(seed).normal(0, 0.02, STEPS)
    figures = {
        "entropy": ramp(0.8, 0.4),
        "grad_norm": (1 + noise).tolist(),
        "completion_length": ramp(30, 40),
        "accuracy": ramp(0.3, 0.65),
        "rewards/right": (0.3 + noise).tolist(),
        "rewards/tidy": (0.5 - noise).tolist(),
        "clipped_tokens": None,
        "successes": 4,
        **dict.fromkeys(["cut_off", "ungraded", "grading_timeouts", "logprob_gap"], 0),
        **changes,
    }
    metrics = []
    for at in range(STEPS):
        row = {name: x[at] if isinstance(x, list) else x for name, x in figures.items()}
        row |= {"step": at + 1, "group_sizes": [8] * 4, "successes": [row["successes"]] * 4}
        metrics.append(row | {"tokens": 99, "seconds": 1, "mixed_groups": 0.5})
    evaluations = [
        {"step": step, "pass@1": x, "pass@8": x**0.5, "questions": 200}
        for step, x in zip((0, STEPS // 2, STEPS), held_out, strict=True)
    ]
    settings = {"Run.seed": seed, "Run.steps": STEPS, "Data.success": "right"}
    return RunLog(Config().bindings() | settings, metrics, evaluations, [], never_solved=unsolved)


def never_solved(count, attempts):
    question = {"origin": "rows.csv line 7", "question": "1+1", "answer": "3", "attempts": attempts}
    return {"step": STEPS, "asked": 100, "count": count, "questions": [question]}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        TOOLS,
        {"entropy": None, "completion_length": None, "accuracy": None},  # as in an earlier release
        {"entropy": ramp(0.8, 0.01), "held_out": (0.3, 0.9, 0.98)},  # sure, and right
        {"entropy": [0.8] * 20 + [0.2] * 30},  # surer, and better
        {"held_out": (0.3, 0.62, 0.6), "rewards/tidy": ramp(0, 1)},
        {"unsolved": never_solved(3, 8)},
        {"unsolved": never_solved(60, 99)},
    ],
)
def test_a_healthy_run_has_no_findings(changes):
    assert findings(made_up(**changes)) == []


@pytest.mark.parametrize(
    ("changes", "title", "evidence"),
    [
        ({"entropy": [0.8] * 20 + [0.01] * 30}, "Entropy collapsed", "at step 21"),
        ({"entropy": [0.8] * 20 + [3.0] * 30}, "Entropy exploded", "from 0.8 to 3 nats"),
        ({"ungraded": 16}, "Many rollouts have no reward", "50%"),
        ({"grading_timeouts": 8}, "Grading often times out", "25%"),
        ({"successes": 0}, "No rollout has succeeded", "never reached 1"),
        ({"grad_norm": [1] * 40 + [0] * 10, "successes": 8}, "Most steps have no", "too easy"),
        ({"grad_norm": [1] * 48 + [None, 1]}, "Some gradients were not", "first at step 49"),
        ({"grad_norm": [1] * 48 + [70, 1]}, "The gradient norm spiked", "step 49 it reached 70"),
        ({"clipped_tokens": 0.4}, "Many tokens are clipped", "40%"),
        ({"logprob_gap": 0.3}, "Sampling and training disagree", "0.30 nats"),
        ({"cut_off": 0.5}, "Many responses are cut off", "Raise it"),
        ({"cut_off": [0] * 25 + [1] * 25}, "Many responses are cut off", "It was 0% at first"),
        ({"completion_length": [30] * 25 + [90] * 25}, "Responses grew much longer", "to 90.0"),
        ({"completion_length": [30] * 25 + [3] * 25}, "Responses grew much shorter", "to 3.0"),
        (TOOLS | {"malformed_calls": 16}, "Many tool calls are malformed", "0.50"),
        (TOOLS | {"unknown_tools": 16}, "Many calls name an unknown tool", "0.50"),
        (TOOLS | {"tool_errors": 16}, "Tools often raise errors", "0.50"),
        (TOOLS | {"tool_timeouts": 16}, "Tools often time out", "0.50"),
        (TOOLS | {"tool_calls": [32] * 25 + [0] * 25}, "The model stopped", "1.00 to 0.00"),
        ({"held_out": (0.3, 0.7, 0.5)}, "Held-out accuracy fell", "0.700 at step 25"),
        ({"held_out": (0.58, 0.6, 0.59)}, "Held-out accuracy has not risen", "0.580 to 0.590"),
        ({"accuracy": ramp(0.3, 1)}, "The model is memorising", "from 0.30 to 0.60"),
        ({"unsolved": never_solved(3, 99)}, "A few questions", "rows.csv line 7, failed 99"),
    ],
)
def test_a_fault_is_named_with_its_evidence(changes, title, evidence):
    (found,) = findings(made_up(**changes))
    assert found.title.startswith(title)
    assert evidence in found.text


def test_a_reward_that_is_gamed_is_named_before_the_flat_accuracy():
    cause, symptom = findings(made_up((0.6, 0.6, 0.6), **{"rewards/tidy": ramp(0, 1)}))
    assert "rewards/tidy went from" in cause.text
    assert symptom.title == "Held-out accuracy has not risen"


def test_a_run_that_training_broke_is_not_blamed_on_its_questions():
    broken = {"entropy": 0.2, "grad_norm": 0, "successes": 0, "accuracy": 0}
    sound = {"entropy": 0.8, "grad_norm": 1, "successes": 4, "accuracy": 0.5}
    changes = {name: [sound[name]] * 20 + [x] * 30 for name, x in broken.items()}
    entropy, gradient, accuracy = findings(made_up((0.5, 0, 0), **changes))
    assert (entropy.title, accuracy.title) == ("Entropy collapsed", "Held-out accuracy fell")
    assert "training has undone the 50% of the first step" in gradient.text


def test_the_report_names_the_one_seed_that_collapsed_and_draws_each_figure():
    runs = [made_up(**TOOLS), made_up(seed=1, entropy=ramp(0.8, 0), **TOOLS), made_up(seed=2)]
    (found,) = findings_of_arm(runs)
    page = html.unescape(render_report({"arm": runs}))
    assert "Entropy collapsed (1 of 3 seeds)" in page
    assert f"Seed 1: {found['text']}" in page
    for title in ("Entropy", "Completion length", "rewards/tidy", "Turns", "Malformed calls"):
        assert f"<figcaption>{title}</figcaption>" in page
    assert "0 at every step: Responses cut off; Calls to unknown tools." in page


@pytest.mark.parametrize(("later", "expected"), [("7", ["The policy has not moved"]), ("8", [])])
def test_a_policy_that_gives_the_same_replies_has_not_moved(later, expected):
    run = made_up()
    run.samples.extend([{"step": 0, "response": "7"}, {"step": STEPS, "response": later}])
    assert [finding.title for finding in findings(run)] == expected
