"""Runs get a verdict only on a figure that measures the same thing in both."""

import json
from functools import partial

import pytest

from adaroll_jax import compare, grade
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.logs import write_rows
from adaroll_jax.study.report import write_report
from adaroll_jax.study.run_log import find_arms
from adaroll_jax.study.statistics import summarise
from tests.own_rows import ROWS
from tests.quick_runs import quick_config
from tests.rewards.test_success import correct, tidy

pytestmark = pytest.mark.usefixtures("unsaved")

SHORT = ("Allocation.strategy = 'uniform'", "Run.steps = 1")
HELD_OUT = [{"question": f"{n}+1", "answer": n + 1, "n": n} for n in range(50, 55)]
QUESTIONS, SUCCESS = "held-out questions or their answers differ", "rule for success differs"


def multiple_of(k):
    return lambda response: len(response) % k == 0


def divides(response, k):
    return len(response) % k == 0


class Divides:
    def __init__(self, k):
        self.k, self.calls = k, 0

    def __call__(self, response):
        self.calls += 1
        return divides(response, self.k)


def answered(answer):
    return [{"question": x["question"], "n": x["n"], "answer": answer} for x in ROWS]


def changed(column, value):
    return [row | {column: value} if row["n"] == 52 else row for row in HELD_OUT]


@pytest.fixture
def pair(run, tmp_path):
    """Trains two runs, and gives the second's summary and the report's page."""

    def pair(first, second, *changes, older=False):
        usual = {"data": answered(0), "eval_data": HELD_OUT}
        run(*SHORT, folder="a", **usual | first)
        run(*SHORT, *changes, folder="b", **usual | second)
        folders = [str(tmp_path / x) for x in "ab"]
        if older:
            log = RunFolder(folders[0]).evaluations
            write_rows(log.path, [{k: x[k] for k in x if k != "digests"} for x in log.rows()])
        write_report(folders, tmp_path / "report.html")
        return summarise(find_arms(folders))["arms"]["b"], (tmp_path / "report.html").read_text()

    return pair


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({}, {"eval_data": changed("question", "2+2+2")}, QUESTIONS),
        ({}, {"eval_data": changed("answer", 7)}, QUESTIONS),
        ({"rewards": correct}, {"rewards": correct, "eval_data": changed("n", 7)}, QUESTIONS),
        ({"rewards": correct}, {"rewards": tidy}, SUCCESS),
        ({"rewards": multiple_of(2)}, {"rewards": multiple_of(3)}, SUCCESS),
        ({"rewards": partial(divides, k=2)}, {"rewards": partial(divides, k=3)}, SUCCESS),
        ({"rewards": Divides(2)}, {"rewards": Divides(3)}, SUCCESS),
        ({}, {"rewards": [correct, tidy]}, SUCCESS),
    ],
)
def test_another_task_gets_no_verdict(pair, first, second, cause):
    arm, page = pair(first, second)
    assert f"b has no verdict against a, because its {cause}." in page
    assert "paired seed" not in page
    compared = ["pass@1_difference", "reward_difference", "times_sooner", "rollouts_to_target"]
    assert {arm[x]["mean"] for x in compared} == {None}


@pytest.mark.parametrize(
    ("rows", "pairs"), [(HELD_OUT, 1), ([x | {"answer": 7} for x in HELD_OUT], 0)]
)
def test_a_log_without_digests_is_known_by_its_samples(pair, rows, pairs):
    assert pair({}, {"eval_data": rows}, older=True)[0]["pass@1_pairs"] == pairs


def test_other_training_rows_prompts_and_shaping_leave_the_verdict_on_pass_rates(pair):
    other = {"data": answered(1)[:9], "rewards": [grade, tidy]}
    arm, page = pair({}, other | {"eval_data": HELD_OUT[::-1]}, "Data.prompt = '{question}=='")
    assert (arm["pass@1_verdict"], arm["reward_verdict"]) == ("undecided", None)
    assert "b is undecided against a" in page


def test_a_reward_that_counts_its_calls_is_the_same_reward(pair):
    same = {"rewards": Divides(2)}
    assert pair(same, same)[0]["pass@1_verdict"] == "undecided"


def test_compare_gives_no_verdict_between_tasks(llama_folder, scripted, tmp_path):
    config = quick_config(llama_folder, *SHORT)
    arms = {"a": config, "same": config, "other": config.replace({"Data.eval_size": 4})}
    found = compare(arms, tmp_path, seeds=1)
    verdicts = [arm["pass@1_verdict"] for arm in json.loads(json.dumps(found))["arms"].values()]
    assert verdicts == [None, "undecided", None]
    assert "other has no verdict against a" in repr(found)
