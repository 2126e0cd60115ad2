"""The generated questions of the comparisons, and their rewards."""

import itertools
import random
import re
import string
from typing import Any

from adaroll_jax.data.arithmetic import OPERATIONS, arithmetic_rows

Rows = list[dict[str, Any]]


def two_digits() -> Rows:
    """A digit added to or taken from a number of two digits, with an answer of two digits."""
    rows = itertools.starmap(_sum, itertools.product(range(10, 100), "+-", range(1, 10)))
    return [row for row in rows if len(row["answer"]) == 2]


def rambling() -> Rows:
    """The warm start learns to follow `tiny`'s answers with 8 random letters, or 26 nats."""
    rng = random.Random(0)
    return [
        row | {"answer": f"{row['answer']} {_letters(rng, 8)}", "number": row["answer"]}
        for _, row in arithmetic_rows()
    ]


def half_dead() -> Rows:
    """As on a real model, half the questions are always right or always wrong."""
    rng = random.Random(0)
    return [row | {"verdict": rng.choice([0, 1, None, None])} for row in rambling()]


def half_impossible() -> Rows:
    rng = random.Random(0)
    return [
        row | {"number": row["answer"], "verdict": rng.choice([0, None])}
        for _, row in arithmetic_rows()
    ]


def five_rows() -> Rows:
    """Each reply should repeat the question's last digit."""
    return [{"question": str(n), "answer": str(n % 10)} for n in (31, 47, 52, 68, 93)]


def like_five_rows() -> Rows:
    """The same with a 0 in front, since a row that is held out is never trained on."""
    return [row | {"question": f"0{row['question']}"} for row in five_rows()]


def noisy_labels() -> Rows:
    return _labelled(range(10_000, 16_000), flipped=0.3)


def clean_labels() -> Rows:
    return _labelled(range(20_000, 20_256), flipped=0)


def mental_arithmetic() -> Rows:
    """SmolLM2-135M often gets the first five kinds right, and seldom the other three."""
    tens = range(10, 200, 10)
    kinds = [
        (range(2, 20), "+", range(2, 20), 300),
        (tens, "+", tens, 300),
        (range(2, 13), "*", range(2, 13), 120),
        (range(13, 100), "*", (2, 10), 170),
        (range(10, 30), "-", range(2, 10), 110),
        (range(20, 100), "+", range(20, 100), 400),
        (range(100, 900), "-", range(11, 100), 300),
        (range(13, 100), "*", range(13, 100), 300),
    ]
    rng = random.Random(0)
    rows = [
        {"question": f"{a} {symbol} {b}", "answer": str(OPERATIONS[symbol](a, b))}
        for lefts, symbol, rights, count in kinds
        for a, b in rng.sample(list(itertools.product(lefts, rights)), count)
    ]
    distinct = {row["question"]: row for row in rows}.values()
    return [row for row in distinct if not _states(row["question"], row["answer"])]


def explains(
    completions: list[str], completion_ids: list[list[int]], answer: list[str]
) -> list[bool]:
    """The answer may be anywhere in the reply. Without a least length, the replies get shorter."""
    replies = zip(completions, completion_ids, answer, strict=True)
    return [len(ids) >= 30 and _states(text, gold) for text, ids, gold in replies]


def _states(response: str, answer: str) -> bool:
    return answer in re.findall(r"\d+(?:\.\d+)?", response.replace(",", ""))


def is_answer(response: str, answer: str) -> bool:
    return response.strip() == answer


def starts_with_number(response: str, number: str) -> bool:
    return response.split(" ")[0] == number


def unless_decided(response: str, number: str, verdict: int | None) -> float:
    return starts_with_number(response, number) if verdict is None else verdict


def ends_in_a_vowel(response: str) -> bool:
    """A format that the warm start keeps only by chance."""
    return response.endswith(tuple("aeiou"))


def _labelled(numbers: range, flipped: float) -> Rows:
    """The question's last letter gives its class. The number before it lets a model memorise."""
    rng = random.Random(0)
    return [
        {"question": f"{n}{'ab'[n % 2]}", "answer": "xy"[(n + (rng.random() < flipped)) % 2]}
        for n in numbers
    ]


def _sum(a: int, symbol: str, b: int) -> dict[str, Any]:
    return {"question": f"{a}{symbol}{b}", "answer": str(OPERATIONS[symbol](a, b))}


def _letters(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=count))
