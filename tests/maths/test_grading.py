import collections
import itertools
import json
from pathlib import Path

import pytest

from adaroll_jax import Data, grade
from adaroll_jax.maths.verdict import quick_grade
from adaroll_jax.rewards.maths import MathsGrader
from tests.quick_runs import compared

# Model-labelled cases, sorted into kinds.
CASES = [
    json.loads(line)
    for name in ("grader_cases.jsonl", "more_grader_cases.jsonl")
    for line in Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
]
# Right answers that get no reward, since a rule that took them would take wrong ones too.
LOST = {"Answer: Alice wins the game.", r"So we get $\boxed{f(x)=\frac1x \text{ for all } x>0}$."}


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
        (r"so $\boxed 2$ it is", r"\boxed{2}"),
        (r"\boxed{\{1, 2\}}", "2, 1"),
        (r"\boxed{\dfrac12}", "0.5"),
        (r"\boxed{2^3}", "8"),
        (r"\boxed{2(3)}", "6"),
        (r"\boxed{\frac{\sqrt2}{2}}", r"\frac{1}{\sqrt{2}}"),
        (r"\boxed{(x+1)^2}", "x^2+2x+1"),
        (r"\boxed{(1.5, \pi/2)}", r"\left( \frac32, \frac{\pi}{2} \right)"),
        (r"\boxed{C}", r"\text{(C)}"),
        (r"\boxed{-5i+6}", "6 - 5i"),
        (r"\boxed{5}", "x=5"),
        (r"\boxed{1+√19, 1-√19}", r"1 \pm \sqrt{19}"),
        (r"\boxed{3\sqrt{13}\text{ cm}}", r"\sqrt{117}"),
        (r"\boxed{52_{8}}", "52_8"),
        (r"\boxed{2^{-99}}", r"\frac{1}{2^{99}}"),
        (r"\boxed{\begin{pmatrix}0.5\\2\end{pmatrix}}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
        (r"With $x = 2$, the answer is $\sqrt{8}$." + "\nI hope that helps.", r"2\sqrt2"),
        (r"So the area is \( \pi \cdot 9 \).", r"9\pi"),
        ("**Answer:** None", "None"),
        (r"The answer is $\frac12$.", r"\frac{1}{2}"),
        (r"So it is \(\sqrt{16}\).", "4"),
        ("It costs $5, and with $2 more it is $7.", "7"),
        (r"\[ \text{Total cost} = 3 \times 6 = 18 \text{ dollars} \]", "18"),
        ("She has 18, since $x^2$ is" + " " * 20 + "small: 18", "18"),
        (r"\boxed{52}", "52_8"),
        (r"\boxed{45, 135, 225}", "45,135,225"),
        (r"\boxed{18~\text{dollars}}", "18"),
        (r"\boxed{-2 \le x \le 7}", r"x \in [-2,7]"),
        (r"\boxed{east}", r"\text{East}"),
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
        ("It is 12, not 6 + 7 = 13", "13"),
        ("It is 12 instead of 6 + 7 = 13", "13"),
        (r"\boxed{4}. The answer is negative 4.", "4"),
        ("The answer is 5. No wait, it's 6.", "5"),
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
        (r"The answer is $\frac{\sqrt{3}}{2}$.", "2"),
        (r"So we get $\frac{\pi}{4}$", "4"),
        (r"The answer is $\frac14$", "14"),
        ("The answer is $4x$", "4"),
        ("The answer is $5!$", "5"),
        ("The answer is 4, 5, 6", "4"),
        (r"\boxed{2 xy}", "2"),
        (r"\boxed{2\mathrm{i}}", "2"),
        (r"\boxed{2\text{ and a half}}", "2"),
        (r"\boxed{5 thousands}", "5"),
        (r"\boxed{DCBA}", "ABCD"),
        (r"\boxed{3R^2}", "3r^2"),
        (r"\boxed{42}", "52_8"),
        (r"\boxed{2^{-99}}", "2^{-98}"),
        (r"\boxed{(e^{-1000}, 1)}", "(e^{-999}, 1)"),
        (r"\boxed{x + 10^{-200}}", "x"),
        (r"\boxed{\pm 2021}", "2021"),
        (r"\boxed{2021}", "±2021"),
        (r"\boxed{3 or maybe 4}", "4"),
        (r"\boxed{4 \text{ or more}}", "4"),
        (r"\boxed{4 \text{ million}}", "4"),
        (r"\boxed{4)(}", "4"),
        (r"\boxed{4\ldots}", "4"),
        (r"\boxed{2(3)}", "5"),
        (r"\boxed{1 2}", "3"),
        (r"\boxed{1 2}", "12"),
        (r"\boxed{3.141593}", r"\pi"),
        (r"\boxed{(2, 1)}", "(1, 2)"),
        (r"\boxed{[1, 2]}", "(1, 2)"),
        (r"\boxed{52_9}", "52_8"),
        (r"\boxed{4\text{ p.m.}}", r"4\text{ a.m.}"),
        (r"The answer is $\sqrt3$ or $\sqrt2$", r"\sqrt2"),
        (r"\boxed{" + "x+" * 1000 + "x}", "1001x"),
    ],
    ids=lambda text: text[:30],
)
def test_wrong(response, answer):
    assert grade(response, answer) == 0


@pytest.mark.parametrize("kind", sorted({case["kind"] for case in CASES}))
def test_model_labelled_cases(kind):
    cases = [case for case in CASES if case["kind"] == kind and case["response"] not in LOST]
    assert [x for x in cases if grade(x["response"], x["answer"]) != x["right"]] == []


@pytest.mark.parametrize(
    ("gold", "plain"),
    [
        ("1E-05", "0.00001"),
        ("1.2E+06", "1200000"),
        ("3.2e5", "320000"),
        ("1 234", "1234"),
        ("<answer>12</answer>", "12"),
        ("14 (pears)", "14"),
    ],
)
def test_a_gold_matches_its_plain_value_without_algebra(gold, plain):
    for response in (plain, f"The answer is {plain}.", rf"\boxed{{{plain}}}", rf"\boxed{{{gold}}}"):
        assert quick_grade(response, gold) == 1
    assert quick_grade(plain + "1", gold) == 0


@pytest.mark.parametrize(
    ("response", "is_marked"),
    [
        (r"So \boxed{\sqrt{49}}.", True),
        ("<answer>7</answer>", True),
        ("3 + 4\n#### 7", True),
        ("Answer: She has 7 left.", True),
        ("So the answer is 7.", True),
        ("7", False),
        ("3 + 4 = 7", False),
        ("#### Step 1\nShe has 7.", False),
        ("The answer is hard to find. She has 7.", False),
        (r"<think>\boxed{7}</think>She has 7.", False),
    ],
)
def test_strict_mode_reads_only_a_marked_answer(response, is_marked):
    assert (grade(response, "7"), grade(response, "7", strict=True)) == (1, is_marked)


def test_a_run_takes_strict_mode_from_its_settings():
    grader = MathsGrader(Data(strict_grading=True))
    assert [compared(grader, x, "7").wait().value for x in ("7", "#### 7")] == [0, 1]


@pytest.mark.parametrize(
    ("response", "rewarded"),
    [
        *[
            (x, "12")
            for x in ("12", "012", "12.", " 12\n", "12a", "a12", "12\ufffd", "=12", "?12!")
        ],
        ("-3", "-3"),
        ("1+2=3", "3"),
        *[(x, None) for x in ("", "1 2", "1+2", "1-2", "2^3", "3x", "x/3", "x>3", "<3", "not 3")],
    ],
)
def test_a_few_bytes_are_graded_by_their_last_number_without_algebra(response, rewarded):
    golds = ["-3", "1", "2", "3", "12"]
    assert [quick_grade(response, x, scraps=True) for x in golds] == [
        gold == rewarded for gold in golds
    ]


def model_solutions(gsm8k):
    """Each solution, its gold, and GSM8K's label."""
    for line in (gsm8k / "example_model_solutions.jsonl").read_text().splitlines():
        row = json.loads(line)
        answer = row["ground_truth"].rpartition("A:")[2]
        attempts = [value for value in row.values() if isinstance(value, dict)]
        yield from ((x["solution"], answer, x["is_correct"]) for x in attempts)


def test_agrees_with_gsm8ks_own_labels(gsm8k):
    verdicts = [grade(text, answer) == label for text, answer, label in model_solutions(gsm8k)]
    assert verdicts == [True] * 5276


def test_reads_gsm8ks_model_solutions_without_their_marked_answer(gsm8k):
    counts = collections.Counter(
        (label, grade(text.rpartition("\nA:")[0], answer))
        for text, answer, label in model_solutions(gsm8k)
        if "\nA:" in text
    )
    assert counts == {(True, 1): 1930, (True, 0): 71, (False, 1): 6, (False, 0): 3258}


def test_math_500s_solutions_match_their_own_answer_and_no_other(math_data):
    rows = list(map(json.loads, (math_data / "math500.jsonl").read_text().splitlines()))
    assert [row["answer"] for row in rows if not grade(row["solution"], row["answer"])] == []
    others = [(a, b["answer"]) for a, b in itertools.pairwise(rows) if a["answer"] != b["answer"]]
    matched = [(row["answer"], other) for row, other in others if grade(row["solution"], other)]
    assert (len(others), matched) == (497, [("5", "x=5")])


def test_every_public_gold_is_rewarded_as_its_own_boxed_answer_without_algebra(gsm8k, math_data):
    files = (gsm8k / "train.jsonl", gsm8k / "test.jsonl", math_data / "math500.jsonl")
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    golds = {row["answer"].rpartition("####")[2] for row in rows}
    assert [gold for gold in golds if quick_grade(rf"\boxed{{{gold}}}", gold) != 1] == []
