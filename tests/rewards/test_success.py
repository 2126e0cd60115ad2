"""What counts as a success, and that no result rests on the order or the size of a reward."""

import contextlib
import io
import itertools
import multiprocessing
import signal
import time
import zlib

import numpy as np
import pytest

from adaroll_jax import InputError, compare, grade, load_config, load_model
from adaroll_jax.config.allocation import STRATEGIES
from adaroll_jax.grpo.update import Learnt, Update
from adaroll_jax.study.report import write_report
from tests.own_rows import ROWS
from tests.quick_runs import quick_config, untimed

AUTO = "Allocation.strategy = 'auto'"
PLAIN = ("Allocation.strategy = 'uniform'", "Run.steps = 1", "Run.eval_every = 0")


def tidy(response):
    return len(response) > 1


def correct(response, n):
    return zlib.crc32(f"{n}{response}".encode()) % 3 == 0


def closeness(response):
    return zlib.crc32(response.encode()) % 97 / 97


def judge(response):
    return 5 + 95 * closeness(response)


def at_most_0(response, n):
    return -abs(len(response) - n)


@pytest.mark.parametrize("success", [None, "correct"])
def test_reordering_the_rewards_changes_no_figure(run, success):
    weights = {"tidy": 0.1, "closeness": 0.7}
    first, *others = (
        untimed(run(AUTO, rewards=list(x), reward_weights=weights, success=success))
        for x in list(itertools.permutations([tidy, correct, closeness]))[::2]
    )
    assert others == [first, first]
    last = first[-1]
    assert last["success"] == success
    if success:
        assert last["pass@1"] == pytest.approx(last["rewards/correct"])
    else:
        assert (last["pass@1"], first[0]["accuracy"], first[0]["ungraded"]) == (None, None, 0)
        assert last["rewards/correct/pass@1"] == pytest.approx(last["rewards/correct"])


def test_no_allocator_acts_on_a_guess(run):
    with pytest.raises(InputError, match=r"correct, tidy could decide success.*Data.success"):
        run(rewards=[tidy, correct])


@pytest.mark.usefixtures("unsaved")
def test_the_grader_decides_wherever_it_stands_and_is_named(run, tmp_path, capsys):
    rows = [{"question": f"{n}+0", "answer": "none"} for n in range(30)]
    result = run(rewards=[tidy, grade], data=rows, folder="run")
    write_report([str(tmp_path / "run")], tmp_path / "report.html")
    assert result.evaluations[-1]["pass@1"] == 0 < result.evaluations[-1]["rewards/tidy"]
    assert "success by 'grade'" in capsys.readouterr().err
    assert "the reward “grade” reaches 1" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("reward", [judge, at_most_0])
def test_a_reward_that_tells_no_success_gives_no_pass_rate(run, reward):
    result = run(AUTO, rewards=reward)
    assert {row["pass@1"] for row in result.evaluations} == {None}
    assert {row["accuracy"] for row in result.metrics} == {None}


def test_such_a_run_is_judged_by_its_reward(llama_folder, scripted, tmp_path):
    def improving(completions, trainer_state, **_):
        return [judge(x) + 100 * (trainer_state.global_step == 1) for x in completions]

    settings = [AUTO, "Data.reward = None", "Run.steps = 2", "Run.eval_every = 1"]
    config = quick_config(llama_folder, *settings, "Run.keep_best = 'pass@1'")
    config = config.replace({"Run.keep_checkpoints": 1})
    found = compare({"a": config, "b": config}, tmp_path, seeds=1, data=ROWS, rewards=improving)
    assert {x.name for x in (tmp_path / "a/seed-0/checkpoints").iterdir()} == {"1", "2"}
    assert load_model(tmp_path / "a/seed-0", step="best")
    assert "its reward differs by +0.000" in " ".join(repr(found).split())
    write_report([str(tmp_path)], tmp_path / "report.html")
    assert "The run is judged by its reward" in (tmp_path / "report.html").read_text()


def test_a_missing_return_stops_the_run(llama_folder, run, monkeypatch):
    def forgetful(response, n):
        if correct(response, n):
            return 1

    def no_gradient_without_an_advantage(self, learner, experience):
        size = sum(abs(float(x.advantage)) for x in experience.minibatches[0])
        return Learnt(learner, {"grad_norm": size}, None)

    monkeypatch.setattr(Update, "learn", no_gradient_without_an_advantage)
    steps = []
    with pytest.raises(InputError, match=r"steps 1 to 10.*missing `return`"):
        run(
            AUTO,
            "Run.steps = 30",
            "Run.eval_every = 0",
            rewards=forgetful,
            callbacks=[steps.append],
        )
    assert 0.1 < np.mean([step.metrics["accuracy"] for step in steps]) < 0.6


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_size_of_a_reward_changes_neither_what_is_trained_on_nor_the_direction(
    run, scripted, strategy
):
    def credit(scale):
        scripted.clear()
        settings = [f"Allocation.strategy = {strategy!r}", "Objective.skip_below = 0.5"]
        settings += ["Run.eval_every = 0", "Objective.name = 'dr_grpo'", "Run.steps = 3"]
        run(*settings, rewards=correct, reward_weights={"correct": scale})
        return [x.rows.advantage * x.rows.weight.sum(axis=1) for x in scripted]

    usual = credit(1)
    for scale in (0.1, 37):
        for theirs, ours in zip(usual, credit(scale), strict=True):
            np.testing.assert_array_equal(abs(ours) > 1e-7 * scale, abs(theirs) > 1e-7)
            np.testing.assert_allclose(
                ours / abs(ours).sum(), theirs / abs(theirs).sum(), atol=1e-5
            )


def test_a_reply_that_hangs_its_reward_gets_the_worst_reward(seen):
    def negative(response):
        time.sleep(5 * (len(response) == 1))
        return -len(response)

    rollouts = seen(*PLAIN, "Data.reward_seconds = 0.05", rewards=negative)
    hung = {x["reward"] for x in rollouts if len(x["response"]) == 1}
    assert hung == {-max(len(x["response"]) for x in rollouts)}


def test_a_reward_may_redirect_the_output_and_set_an_alarm(seen):
    def prints(response):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which only the main thread may do
        with contextlib.redirect_stdout(io.StringIO()) as output:
            time.sleep(0.001)
            print(response)
        return output.getvalue() == f"{response}\n"

    assert {x["reward"] for x in seen(*PLAIN, rewards=prints)} == {1}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_a_reward_forks_can_be_terminated(seen):
    def forks(response):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        child.start()
        child.terminate()
        child.join(5)
        return child.exitcode == -signal.SIGTERM

    small = ("Allocation.batch_size = 1", "Allocation.group_size = 2")
    assert {x["reward"] for x in seen(*PLAIN, *small, rewards=forks)} == {1}


def test_a_changed_objective_brings_its_own_advantage():
    loaded = load_config("tiny", ["Objective.name = 'dr_grpo'"])
    assert load_config("tiny").replace({"Objective.name": "dr_grpo"}) == loaded
    assert loaded.objective.advantage_name == "centered"
