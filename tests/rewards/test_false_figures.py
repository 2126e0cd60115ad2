"""Rewards that could mislead: a missing `return`, several with no success, and a penalty."""

import collections
import itertools
import zlib

import numpy as np
import pytest

from adaroll_jax import Data, InputError, grade
from adaroll_jax.config.rewards import make_harness, make_rewards
from adaroll_jax.rewards.calls import Calls
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.logs import best_evaluations, write_rows
from adaroll_jax.runs.stored_model import saved_step
from adaroll_jax.study.report import write_report
from adaroll_jax.study.run_log import RunLog

AUTO = "Allocation.strategy = 'auto'"
LONG = (AUTO, "Run.steps = 9", "Run.max_failed_steps = 3", "Run.eval_every = 0")
STEP = 32  # rollouts


def is_right(response):
    return zlib.crc32(response.encode()) % 2 == 0


def tidy(response):
    return len(response) > 1


def forgetful(value, lucky=()):
    """Gives None for a wrong response. In the `lucky` steps, every response is right."""
    calls = itertools.count()

    def right(response):
        if next(calls) // STEP + 1 in lucky or is_right(response):
            return value

    return right


@pytest.mark.parametrize(
    ("value", "lucky", "stop"),
    [(True, [2], 3), (1, [1, 2, 3, 4], 5), (0.5, [], 3), (-1, [3], 3)],
)
def test_a_missing_return_stops_the_run_whatever_its_value_and_luck(run, value, lucky, stop):
    with pytest.raises(InputError, match=rf"1 to {stop}, .*'right' .* {value:g} or None.*`return`"):
        run(*LONG, rewards=forgetful(value, lucky))


@pytest.mark.parametrize("strategy", ["uniform", "until_solved", "curriculum"])
def test_a_gradient_from_elsewhere_does_not_hide_a_missing_return(run, strategy):
    changes = (*LONG, f"Allocation.strategy = {strategy!r}")
    with pytest.raises(InputError, match="missing `return`"):
        run(*changes, rewards=[forgetful(1), tidy], success="right")


def test_a_missing_return_stops_a_resume_and_a_branch_until_it_is_mended(run, tmp_path):
    for steps in ("1 to 3", "1 to 6"):
        with pytest.raises(InputError, match=f"{steps}.*missing `return`"):
            run(*LONG, rewards=forgetful(1), folder="run")
    with pytest.raises(InputError, match=r"7 to 9.*missing `return`"):
        run(*LONG, "Run.steps = 20", rewards=forgetful(1), start_from=str(tmp_path / "run"))
    assert len(run(*LONG, rewards={"right": is_right}, folder="run").metrics) == 9


@pytest.mark.parametrize(
    "values",
    [
        lambda call: int(call > 5),  # a task that is mastered after its first failures
        lambda call: 0,  # a task that is too hard so far
        lambda call: 5 + call % STEP,  # a judge's marks, whose mean never changes
    ],
)
def test_a_judge_that_sometimes_gives_none_does_not_stop_the_run(run, values):
    calls = itertools.count()

    def judge():
        return values(call) if (call := next(calls)) % 8 else None

    assert [row["ungraded"] for row in run(*LONG, rewards=judge).metrics] == [4] * 9


def test_mixed_groups_are_those_whose_rewards_differ(run):
    def small(response, n):
        return 0.5 * (n % 2 or is_right(response))

    def large(response, n):
        return None if len(response) == 1 else 2 * (n % 3 == 0 and tidy(response[1:]))

    steps = []
    run(AUTO, rewards=[small, large], callbacks=[steps.append])
    for step in steps:
        groups = collections.defaultdict(set)
        for rollout in step.rollouts:
            groups[rollout["group"]].add(rollout["reward"])
        assert step.metrics["mixed_groups"] == np.mean([len(x) > 1 for x in groups.values()])
    assert 0 < np.mean([step.metrics["mixed_groups"] for step in steps]) < 1


def test_a_perfect_reward_never_has_a_pass_rate_of_0(run, tmp_path):
    perfect = {"half": lambda: 0.5, "two": lambda: 2, "no_fine": lambda: 0, "fine": lambda: 1}
    last = run(AUTO, rewards=perfect, reward_weights={"fine": -1}).evaluations[-1]
    passes = {name: x for name, x in last.items() if name.endswith("pass@1")}
    assert passes == {"pass@1": None, "rewards/two/pass@1": 1}

    alone = run(AUTO, rewards=lambda: 0.5, folder="run")
    assert (alone.evaluations[-1]["pass@1"], alone.metrics[-1]["accuracy"]) == (None, None)
    write_report([str(tmp_path / "run")], tmp_path / "report.html")
    assert "never solved" not in (tmp_path / "report.html").read_text()


def rude(completions, trainer_state, **_):
    """Least often at step 1, and most often at step 2."""
    share = [0.5, 0.25, 1, 0.75][trainer_state.global_step]
    return [at < share * len(completions) for at in range(len(completions))]


@pytest.mark.parametrize(
    ("figure", "success"), [("pass@1", None), ("pass@1", "rude"), ("rewards/rude", None)]
)
def test_the_best_checkpoint_has_the_least_penalty(run, tmp_path, figure, success):
    changes = [AUTO, "Run.steps = 3", "Run.eval_every = 1", "Run.keep_checkpoints = 1"]
    objects = {"rewards": rude, "reward_weights": {"rude": -1}, "success": success}
    result = run(*changes, f"Run.keep_best = {figure!r}", folder="run", **objects)
    assert [row["reward"] for row in result.evaluations] == [-0.5, -0.25, -1, -0.75]
    assert {row["pass@1"] for row in result.evaluations} == {None}
    assert saved_step(RunFolder(tmp_path / "run"), "best") == 1


def test_an_older_log_keeps_the_best_step_whose_checkpoint_it_kept_and_loses_its_pass_rate(
    run, tmp_path
):
    run(AUTO, rewards=is_right, reward_weights={"is_right": -1}, folder="run")
    older = [{"step": n, "pass@1": x, "rewards/is_right": x} for n, x in enumerate([0.2, 0.9])]
    write_rows(tmp_path / "run/eval.jsonl", older)
    assert best_evaluations(older, "rewards/is_right") == older[1:]
    assert RunLog.read(tmp_path / "run").last("pass@1") is None


def test_the_best_step_is_never_one_whose_checkpoint_was_dropped():
    figures = [(0.2, -0.2), (0.9, -0.9), (None, -0.5), (None, -0.7)]
    log = [{"step": n, "pass@1": x, "reward": y} for n, (x, y) in enumerate(figures)]
    best = [best_evaluations(log[: n + 1], "pass@1")[0]["step"] for n in range(4)]
    assert best == [0, 1, 2, 2]


def test_an_allocator_samples_until_a_penalty_is_avoided(seen):
    strategy = "Allocation.strategy = 'until_solved'"
    rollouts = seen(strategy, rewards=is_right, reward_weights={"is_right": -1})
    assert {(x["reward"], x["success"]) for x in rollouts} == {(0, 1), (-1, 0)}
    followed = [a for a, b in itertools.pairwise(rollouts) if a["group"] == b["group"]]
    assert {x["reward"] for x in followed} == {-1}


def test_the_grader_decides_when_the_environment_is_a_penalty():
    class Cost:
        def __init__(self, row):
            self.prompt, self.step = lambda: row["question"], lambda reply: 1

    data = Data(reward_weights={"environment": -1})
    harness = make_harness(data, Calls(None), environment=Cost)
    assert make_rewards(data, grade, harness=harness).success == "grade"
