"""What a user's rewards are given, and what becomes of their values."""

import copy
import functools
import json
import math
from decimal import Decimal

import datasets
import jax.numpy as jnp
import numpy as np
import pytest

from adaroll_jax import InputError, grade
from tests.own_rows import NO_EVALUATION, ROWS
from tests.quick_runs import untimed

CALLS = []


def odd(response):
    return int(response) % 2


def length(response):
    return len(response) / 2


def recording(text, gold):
    return CALLS.append(gold) or 0


def recording_answer(response, answer):
    return CALLS.append(answer) or 0


def recording_solution(response, solution):
    return CALLS.append(solution) or 0


def test_the_objective_gets_the_weighted_sum_and_the_allocator_the_success(run, scripted):
    steps = []
    result = run(
        "Run.steps = 1",
        rewards=[length, odd],
        reward_weights={"length": -0.1},
        success="odd",
        advantage=lambda rewards, _: rewards,
        callbacks=[steps.append],
    )
    texts, (metrics,) = [x["response"] for x in steps[0].rollouts], result.metrics
    expected = [int(text) % 2 - 0.05 * len(text) for text in texts]
    np.testing.assert_allclose(scripted[0].rows.advantage, expected, rtol=1e-6)
    assert [x["reward"] for x in steps[0].rollouts] == pytest.approx(expected)
    assert metrics["reward"] == pytest.approx(np.mean(expected))
    assert metrics["rewards/length"] == pytest.approx(np.mean(list(map(length, texts))))
    assert sum(metrics["successes"]) == sum(map(odd, texts)) == 32 * metrics["rewards/odd"]
    assert result.evaluations[0]["pass@1"] == pytest.approx(result.evaluations[0]["rewards/odd"])


@pytest.mark.parametrize(("value", "success"), [(0.99, 0), (sum([0.1] * 10), 1), (7, 1), (-3, 0)])
def test_success_is_a_reward_that_reaches_1_before_it_is_weighted(seen, value, success):
    rollouts = seen(rewards={"it": lambda: value}, reward_weights={"it": 0.5})
    assert {(x["success"], x["reward"]) for x in rollouts} == {(success, value / 2)}


def test_names_in_a_config_give_the_same_run_as_objects(run):
    named = f"Data.reward = {{'odd': '{__name__}:odd', 'length': '{__name__}:length'}}"
    source = "Data.source = 'python:tests.own_rows:ROWS'"
    by_name = run(named, source, "Data.reward_weights = {'length': 0.3}", data=None, success="odd")
    assert untimed(by_name) == untimed(
        run(rewards=[odd, length], reward_weights={"length": 0.3}, success="odd")
    )


def test_a_row_arrives_untouched_whatever_an_earlier_call_did_to_it(seen):
    rows = [
        {"prompt": f" {n} ", "answer": {"a": [1.5, None]}, "Odd name": " #### x", 3: (n,), "n": n}
        for n in range(5)
    ]
    original, checked = copy.deepcopy(rows), []

    def reward(answer, row, prompt, n, response, scale=2):
        checked.append(
            (row, answer, prompt, scale) == (original[n], {"a": [1.5, None]}, f" {n} ", 2)
        )
        answer["a"].pop()
        return 0

    seen(data=rows, rewards=reward)
    assert (checked, rows) == ([True] * 32, original)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "Dataset", "generator"])
def test_columns_keep_their_types_from_every_source(seen, tmp_path, kind):
    rows = [{"question": f"{n}", "nums": [n, 2], "target": n + 0.5, "ok": True} for n in range(5)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    data = {"Dataset": datasets.Dataset.from_list(rows), "generator": iter(rows)}
    given = []
    seen(
        data=data.get(kind, tmp_path / f"a.{kind}"),
        rewards=[lambda row: given.append(repr(row)) or 0, lambda response, target: target % 1],
        success="reward",
    )
    assert len(given) == 32
    assert set(given) <= set(map(repr, rows))


@pytest.mark.parametrize(
    ("name", "expected"), [("recording", "7"), ("recording_answer", "7"), ("recording_solution", 8)]
)
def test_a_reward_gets_the_same_arguments_however_it_is_named(seen, tmp_path, name, expected):
    rows = [{"question": n, "answer": "So.\n#### 7", "solution": 8} for n in range(9)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    CALLS.clear()
    seen(f"Data.reward = '{__name__}:{name}'", f"Data.source = '{tmp_path}/a.jsonl'", data=None)
    seen(data=tmp_path / "a.jsonl", rewards=globals()[name])
    assert [expected] * 64 == CALLS


def test_the_maths_grader_can_be_one_reward_of_several(seen):
    rows = [{"question": n, "answer": "It is\n#### 7"} for n in range(9)]
    rollouts = seen("Sampling.max_new_tokens = 2", data=rows, rewards=[grade, length])
    assert [x["success"] for x in rollouts] == [x["response"] == "7" for x in rollouts]
    assert {x["reward"] for x in rollouts} == {0.5, 1.5}


class Scaled:
    def __call__(self, response, **columns):
        return columns["n"] * 2


@pytest.mark.parametrize(
    "reward",
    [
        Scaled(),
        functools.partial(lambda response, n, by: n * by, by=2),
        lambda response, n, /: np.float32(2 * n),
        lambda *, n: jnp.asarray(2 * n),
        lambda text, n: Decimal(2 * n),
        lambda completions, n, **_: np.array(n) * 2,
    ],
)
def test_any_kind_of_function_and_number_is_taken(seen, reward):
    assert all(x["reward"] == 2 * x["row"]["n"] for x in seen(rewards=reward))


def test_trls_own_rewards_get_a_whole_step_as_they_do_in_trl(seen):
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    calls = []

    def watching(prompts, completions, trainer_state, n, **others):
        calls.append((prompts, completions, trainer_state.global_step, n, others))
        return [1.0] * len(prompts)

    rows = [row | {"prompt": [{"role": "user", "content": f"{row['n']}"}]} for row in ROWS]
    rewards = [watching, think_format_reward, get_soft_overlong_punishment(5, 2)]
    rollouts = seen("Allocation.strategy = 'uniform'", data=rows, rewards=rewards)
    ((prompts, completions, step, n, others),) = calls
    assert prompts == [rows[i]["prompt"] for i in n]
    assert (step, n) == (0, np.repeat(n[::8], 8).tolist())
    assert completions == [[{"role": "assistant", "content": x["response"]}] for x in rollouts]
    assert {"question", "digits", "completion_ids"} <= others.keys() - {"prompt"}
    penalty = {3: -0.5, 4: -1}  # by the digits, which a stop token follows
    assert [x["reward"] for x in rollouts] == [
        1 + penalty.get(len(x["response"]), 0) for x in rollouts
    ]


def test_none_leaves_a_reward_out_and_without_success_the_rollout_is_ungraded(seen):
    def first(response):
        return None if len(response) == 1 else 1

    def second(response):
        return None if len(response) == 2 else 0.5

    def in_trls_way(completions):
        return list(map(first, completions))

    def by_length(rewards):
        rollouts = seen(
            "Allocation.strategy = 'curriculum'", rewards=rewards, success=rewards[0].__name__
        )
        return {min(len(x["response"]), 3): (x["reward"], x["success"]) for x in rollouts}

    assert by_length([first, second]) == {1: (None, None), 2: (1, 1), 3: (1.5, 1)}
    assert by_length([in_trls_way, second]) == {1: (0.5, 0), 2: (1, 1), 3: (1.5, 1)}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (lambda n: "1", "returned '1' for data row"),
        (lambda n: math.inf, "returned inf for data row"),
        (lambda n: math.nan, "returned nan for data row"),
        (lambda n: [1], r"returned \[1\] for data row"),
        (lambda n: 1 / 0, "raised ZeroDivisionError .* on data row"),
        (lambda n: exit(0), "raised SystemExit"),
    ],
)
def test_a_bad_value_names_the_reward_and_row(seen, bad, cause):
    with pytest.raises(InputError, match=f"'moody' .*{cause}"):
        seen(rewards={"odd": odd, "moody": bad}, success="odd")


def test_a_bad_value_loses_no_step(run, tmp_path):
    steps, changes = [], ["Run.eval_every = 0", "Data.success = 'odd'"]
    rewards = {"odd": odd, "moody": lambda n: math.inf if len(steps) == 3 else 0}
    with pytest.raises(InputError, match="'moody'"):
        run(*changes, folder="run", rewards=rewards, callbacks=[steps.append])
    assert [x.name for x in (tmp_path / "run/checkpoints").iterdir()] == ["3"]

    rewards["moody"] = lambda n: 0
    resumed = run(*changes, folder="run", rewards=rewards, callbacks=[steps.append])
    assert [step.number for step in steps] == [1, 2, 3, 4]
    assert untimed(resumed) == untimed(run(*changes, rewards=rewards))


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ({"rewards": lambda completions: [1]}, r"returned 1 values for a batch of \d+ .* data row"),
        ({"rewards": lambda completions: 1.0}, "one value for each completion"),
        ({"rewards": lambda response, n, digit: 0}, "row 1 has no column 'digit'.*'digits'"),
        ({"rewards": lambda response, digit: 0}, "row 1 has no column 'digit'.*'digits'"),
        ({"rewards": lambda response, gold: 0}, "row 1 .* 'reward' takes 'gold'"),
        ({"rewards": lambda completions, solution: 0}, "row 1 has no column 'solution'"),
        (
            {"rewards": lambda response, n: 0, "data": [*ROWS, {"question": "1", "answer": 1}]},
            "row 31",
        ),
        ({"rewards": lambda answer, response: 0}, "no column 'answer'"),
        ({"rewards": 3}, "must be a function"),
        ({"rewards": []}, "must be a function, a list"),
        ({"rewards": odd, "success": "od"}, "Did you mean 'odd'"),
        ({"rewards": odd, "reward_weights": {"even": 1}}, "reward_weights must be one of odd"),
        ({"rewards": odd, "reward_weights": {"odd": math.nan}}, "finite"),
        ({"rewards": odd, "data": ["1+1"]}, "data row 1 must be an object"),
        ({"rewards": odd, "data": {"question": ["1+1"]}}, "a list of dicts"),
        ({"rewards": odd, "data": []}, "holds no row"),
        ({}, "data row 1 must have one 'answer'"),
    ],
)
def test_a_mistake_is_named_and_the_folder_stays_usable(run, unsaved, objects, cause):
    with pytest.raises(InputError, match=cause):
        run(folder="run", **objects)
    assert len(run("Run.steps = 1", NO_EVALUATION, folder="run", rewards=length).metrics) == 1


def test_graded_rewards_are_refused_by_an_advantage_that_needs_two_values(run):
    with pytest.raises(InputError, match="at most two values"):
        run("Objective.advantage = 'multi_scale'", rewards=length)


def decorated(*arguments, **options):
    return recording(*arguments, **options)


def test_a_decorated_reward_gets_the_response_and_the_answer(seen, tmp_path):
    (tmp_path / "a.csv").write_text("question,answer,level\n1,7,Level 3\n")
    CALLS.clear()
    seen(f"Data.reward = '{__name__}:decorated'", f"Data.source = '{tmp_path}/a.csv'", data=None)
    assert set(CALLS) == {"7"}


def test_a_parameter_is_never_bound_to_something_else_in_silence(seen):
    rows = [{"question": "raw", "prompt": "1+1", "answer": "7", "gold": "g", "scale": 5}]

    def given(reward, *changes, beside=()):
        return seen(*changes, data=rows, rewards=[reward, *beside])[0]["rewards"]["reward"]

    assert given(functools.partial(lambda response, scale: scale, scale=2)) == 2
    assert given(lambda response, answer: answer == "g", "Data.answer_column = 'gold'")
    assert given(lambda prompt: prompt == "raw", "Data.question_column = 'question'")
    assert given(
        lambda prompts, completions: [x == "1+1" for x in prompts],
        "Data.answer_column = 'answer'",
        beside=[grade],
    )
    with pytest.raises(InputError, match="first parameter, 'gold'"):
        given(lambda gold, completion: 0)


def test_a_resume_checks_every_column_and_not_the_rewards_parameters(run, tmp_path):
    rows = [{"question": f"{n}", "answer": f"{n}", "bonus": 1} for n in range(9)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run(
        "Run.steps = 1", folder="run", data=tmp_path / "a.jsonl", rewards=lambda response, answer: 0
    )
    run("Run.steps = 2", folder="run", data=tmp_path / "a.jsonl", rewards=lambda answer, prompt: 0)
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(row | {"bonus": 2}) for row in rows))
    with pytest.raises(InputError, match="have since changed"):
        run(folder="run", data=tmp_path / "a.jsonl", rewards=lambda response, answer: 0)
