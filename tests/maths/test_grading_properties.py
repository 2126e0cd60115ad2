"""Any text gets a grade. The long inputs would take many minutes if a search were quadratic."""

import random

import pytest

from adaroll_jax.maths.verdict import Formulas, quick_grade

PIECES = [
    *" \n1$(){}[]\\*_#-,.=^/|aAx²√½°\x00\ud800٣ſİ",  # noqa: RUF001
    *["1,", "1 ", "1.", "0.1", "1/0", "1e999", "$1", "$$", "1+", "x=", "x, ", "**", "<<", " (a"],
    *[r"\(", r"\[", r"\,", r"\text{", r"\frac{", r"\overline{3}", "...", r"\{x \mid ", r"\in "],
    *[r"\boxed{", r"\boxed{1}", r"\boxed{1} or ", r"\boxed ", "<answer>", "<answer>1</answer>"],
    *["<think>", "</think>", "####", "#### a\n", "#### Step 1\n", "\nA: ", "\nNote", "A) "],
    *["Answer: ", "the answer is ", "the answer is correct ", "1 or ", "not ", ". Wait, "],
    *["1 cm ", "1 apples ", " million", "for all ", "real ", "th"],
]
LENGTH = 200_000


def texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randrange(12))) for _ in range(count)]


def is_a_grade(found):
    return isinstance(found, Formulas) or found in (0, 1)


@pytest.mark.parametrize("frame", ["%s", r"\boxed{%s}", "Answer: %s", "<answer>%s</answer>"])
def test_any_response_and_gold_get_a_grade(frame):
    for response, gold in zip(texts(0, 500), texts(1, 500), strict=True):
        for answer in (gold, "1", "B"):
            assert is_a_grade(quick_grade(frame % response, answer))
        assert is_a_grade(quick_grade(frame % response, gold, strict=True))


@pytest.mark.parametrize("piece", PIECES, ids=ascii)
def test_a_long_repetition_gets_a_grade(piece):
    text = piece * (LENGTH // len(piece))
    assert is_a_grade(quick_grade(f"1{text}!", "7"))
    assert is_a_grade(quick_grade(f"The answer is {text}!", "yes"))
    assert is_a_grade(quick_grade(rf"\boxed{{{text}}}{text}", text + "!"))


def test_nothing_in_the_thinking_changes_a_grade():
    for thinking in texts(2, 500):
        response = f"<think>{thinking}</think>The answer is 7."
        assert (quick_grade(response, "7"), quick_grade(response, "1")) == (1, 0)
        assert quick_grade(f"<think>{thinking.replace('/think', '')}", "1") == 0
