import json
import math

import pytest

from adaroll_jax import InputError
from adaroll_jax.tasks.grading import grade
from adaroll_jax.tasks.question import Question
from adaroll_jax.tasks.reward import load_verifier


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("72", "72"),
        ("48 + 24 = 72 clips.", "72"),
        ("#### 72\nCheck: 3 clips", "72"),
        ("The answer is 18 dollars for 2 days.", "18"),
        ("The answer is 3 + 4 = 7.", "7"),
        ("**Answer:**\n\n**$1,080.00**", "1080"),
        (r"so \boxed{\$1{,}080} in 3 days", "1,080"),
        (r"\boxed{18 \text{ dollars}}", "18"),
        (r"\boxed{x = 4}", "4"),
        ("It falls to −3.", "-3"),
        ("She owes -$3", "-3"),
        ("25", "025"),
        ("27", "27.0"),
        (r"\boxed{\frac{1}{2}}", "0.5"),
        ("That is 60%.", "60"),
        (r"\boxed{x^{2} + 1}", "x^{2}+1"),
    ],
)
def test_right(response, answer):
    assert grade(response, answer) == 1


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("", "0"),
        ("172", "72"),
        ("72 in April, so 96 in all", "72"),
        ("-3", "3"),
        ("3", "-3"),
        ("1.5", "5"),
        ("1/2", "2"),
        ("1/0", "1"),
        ("0.33333333333333333333", "1/3"),
        ("3 or maybe 4", "4"),
        ("The answer is 4 or 5", "4"),
        (r"4, so \boxed{}", "4"),
        (r"\boxed{14}", "4"),
        (r"\boxed{4", "4"),
        (r"\boxed{4} no, \boxed{5}", "4"),
        (r"\boxed{4 million}", "4"),
        (r"\boxed{4 pi}", "4"),
        ("±2021", "2021"),
        ("2^-99", "2^-98"),
        ("The answer is 2^10", "2"),
        ("5^{5^{5^{5^5}}}", "5"),
        ("so we need 48 + 24", "24"),
        ("9" * 10_000, "9"),
    ],
    ids=lambda text: text[:30],
)
def test_wrong(response, answer):
    assert grade(response, answer) == 0


def test_agrees_with_gsm8ks_own_labels(gsm8k):
    verdicts = []
    for line in (gsm8k / "example_model_solutions.jsonl").read_text().splitlines():
        row = json.loads(line)
        answer = row["ground_truth"].rpartition("A:")[2]
        attempts = [value for value in row.values() if isinstance(value, dict)]
        verdicts += [grade(a["solution"], answer) == a["is_correct"] for a in attempts]
    assert verdicts == [True] * 5276


def test_answers_that_only_text_can_match_are_named(caplog):
    load_verifier(None, [Question("?", "12", "line 1"), Question("?", "x + 1", "line 2")])
    assert "1 answers are not plain numbers" in caplog.text
    assert "line 2" in caplog.text


def by_response(response, answer):
    return {"right": True, "wrong": 0.0, "unknown": None, "partial": 0.5}[response]


def test_a_users_reward_is_held_to_zero_one_or_none():
    verify = load_verifier(f"{__name__}:by_response", [])
    assert (verify("right", ""), verify("wrong", "")) == (1, 0)
    assert math.isnan(verify("unknown", ""))
    with pytest.raises(InputError, match=r"must return 0, 1 or None, not 0\.5"):
        verify("partial", "")
    with pytest.raises(InputError, match="raised KeyError"):
        verify("other", "")
    with pytest.raises(InputError, match="no attribute 'absent'"):
        load_verifier(f"{__name__}:absent", [])
