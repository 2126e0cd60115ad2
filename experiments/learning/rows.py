"""The generated questions of the comparisons, and their rewards."""

import itertools
import random
import re
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from adaroll_jax.tasks.arithmetic import arithmetic_rows

Rows = list[dict[str, Any]]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def first_letters() -> Rows:
    """The first 8,000 of SmolLM2's tokens that start a word and have four small letters or more."""
    vocabulary = Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json")).get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    words = [token[1:] for token in tokens if re.fullmatch("Ġ[a-z]{4,}", token)]
    return [{"question": word, "answer": word[0]} for word in words[:8000]]


def rambling() -> Rows:
    """The warm start learns to follow `tiny`'s answers with 8 random letters, or 26 nats."""
    rng = random.Random(0)
    return [
        row | {"answer": f"{row['answer']} {_letters(rng, 8)}", "number": row["answer"]}
        for _, row in arithmetic_rows()
    ]


def is_answer(response: str, answer: str) -> bool:
    return response.strip() == answer


def starts_with_number(response: str, number: str) -> bool:
    return response.split(" ")[0] == number


def _sum(a: int, symbol: str, b: int) -> dict[str, Any]:
    return {"question": f"{a}{symbol}{b}", "answer": str(a + b if symbol == "+" else a - b)}


def _letters(rng: random.Random, count: int) -> str:
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=count))
