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
        ("Answer: In 3 days she earns $54.", "54"),
        ("Answer:\n1. First, add 3 and 4.\n2. The total is 7.", "7"),
        ("The answer is 7. It took 2 steps.", "7"),
        ("#### Step 1\nAdd.\n#### Step 2\nSo she has 18 dollars.", "18"),
        ("To find the answer: first add 3 and 4.\nThen double it: 14.", "14"),
        ("A: 5 apples\nB: 7\nTotal 12", "12"),
        ("The answer is 18 dollars (a day = 24 hours)", "18"),
        ("Eggs left: 9\n* 18 dollars", "18"),
        ("She pays $20\n- $18", "18"),
        ("120 minutes or 2 hours", "2"),
        (r"\boxed{2\frac{1}{2}}", "2.5"),
        ("-2 1/2", "-2.5"),
        ("It is –3", "-3"),
        (r"\boxed{18\text{dollars}}", "18"),
        (r"\boxed{18 \text{ m}}", "18"),
        (r"\boxed{18\,\text{km}}", "18"),
        (r"\boxed{90^\circ}", "90"),
        ("18 m^2", "18"),
        ("Rs.18", "18"),
        ("so...18", "18"),
        ("0.00001", "1e-05"),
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
        (r"\boxed{4 x}", "4"),
        ("Answer: In 3 days she earns $54.", "3"),
        (r"\boxed{2\frac{1}{2}}", "10.5"),
        ("2 1/2", "0.5"),
        (r"The answer is 9 \times 2", "9"),
        ("The answer is 9 x 2", "9"),
        (r"18 \div 2", "2"),
        ("The answer is 3, 4, or 5", "3"),
        ("3 apples or 4 apples", "4"),
        (r"\boxed{x=3 or x=4}", "4"),
        (r"\boxed{x >= 4}", "4"),
        ("1 000", "0"),
        ("3:30", "30"),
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


def swapped(answer, response):
    return 0


@pytest.mark.parametrize("name", [f"{__name__}:swapped", "math:sqrt", "math:pi"])
def test_a_reward_that_takes_other_arguments_is_refused_at_once(name):
    with pytest.raises(InputError, match=r"function of \(response, answer\)"):
        load_verifier(name, [])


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
