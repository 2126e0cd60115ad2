import itertools
import json

import pytest

from adaroll_jax import grade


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


def test_agrees_with_gsm8ks_own_labels(gsm8k):
    verdicts = []
    for line in (gsm8k / "example_model_solutions.jsonl").read_text().splitlines():
        row = json.loads(line)
        answer = row["ground_truth"].rpartition("A:")[2]
        attempts = [value for value in row.values() if isinstance(value, dict)]
        verdicts += [grade(a["solution"], answer) == a["is_correct"] for a in attempts]
    assert verdicts == [True] * 5276


def test_math_500s_solutions_match_their_own_answer_and_no_other(math_data):
    rows = list(map(json.loads, (math_data / "math500.jsonl").read_text().splitlines()))
    assert [row["answer"] for row in rows if not grade(row["solution"], row["answer"])] == []
    others = [(a, b["answer"]) for a, b in itertools.pairwise(rows) if a["answer"] != b["answer"]]
    matched = [(row["answer"], other) for row, other in others if grade(row["solution"], other)]
    assert (len(others), matched) == (497, [("5", "x=5")])
