"""The generated questions of the comparisons, and their rewards."""

import itertools
import random
import re
import string
from typing import Any

from adaroll_jax.tasks.arithmetic import arithmetic_rows

Rows = list[dict[str, Any]]

ENDLESS_A_LEVEL = 40_000  # 200 steps ask at most a quarter of them all


def endless() -> Rows:
    """Sums and differences whose second operand has one, two or three digits."""
    kinds = [
        (range(10, 9000), "+", range(5)),
        (range(10, 9000), "+", range(5, 10)),
        (range(10, 9000), "-", range(1, 6)),
        (range(10, 900), "+", range(10, 60)),
        (range(100, 400), "+", range(100, 400)),
    ]
    rng, rows = random.Random(0), []
    for lefts, symbol, rights in kinds:
        pairs = [(a, b) for a, b in itertools.product(lefts, rights) if a >= b]
        rows += [_sum(a, symbol, b) for a, b in rng.sample(pairs, ENDLESS_A_LEVEL)]
    return rows


def two_digits() -> Rows:
    """A digit added to or taken from a number of two digits, with an answer of two digits."""
    rows = itertools.starmap(_sum, itertools.product(range(10, 100), "+-", range(1, 10)))
    return [row for row in rows if len(row["answer"]) == 2]


def next_letters() -> Rows:
    """Two letters, each of which is to be replaced by the one that follows it in the alphabet."""
    following = dict(itertools.pairwise(string.ascii_lowercase))
    return [
        {"question": f"{a} {b}", "answer": f"{following[a]} {following[b]}"}
        for a, b in itertools.permutations(following, 2)
    ]


def rambling() -> Rows:
    """The warm start learns to follow `tiny`'s answers with 8 random letters, or 26 nats."""
    rng = random.Random(0)
    return [
        row | {"answer": f"{row['answer']} {_letters(rng, 8)}", "number": row["answer"]}
        for _, row in arithmetic_rows()
    ]


def is_answer(response: str, answer: str) -> bool:
    return response.strip() == answer


def starts_with_answer(response: str, answer: str) -> bool:
    return re.match(rf"{answer}(?!\d)", response) is not None


def starts_with_number(response: str, number: str) -> bool:
    return response.split(" ")[0] == number


def _sum(a: int, symbol: str, b: int) -> dict[str, Any]:
    return {"question": f"{a}{symbol}{b}", "answer": str(a + b if symbol == "+" else a - b)}


def _letters(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=count))
