"""Generated arithmetic of graded difficulty."""

import hashlib
import itertools
import operator
from collections.abc import Iterator
from typing import Any

QUESTIONS_A_LEVEL = 1000
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# From easy to hard: the left operands, the operation and the right operands.
LEVELS = {
    1: (range(10, 210), "+", range(2)),
    2: (range(10, 200), "+", range(2, 8)),
    3: (range(10, 200), "-", range(1, 7)),
    4: (range(10, 50), "+", range(10, 50)),
    5: (range(10, 40), "*", range(10, 40)),
}


def arithmetic_rows() -> Iterator[tuple[str, dict[str, Any]]]:
    """The same distinct questions on every call, each after its origin.

    The larger operand comes first, so that no question is a held-out one with its operands swapped.
    """
    for level, (lefts, symbol, rights) in LEVELS.items():
        pairs = [(a, b) for a, b in itertools.product(lefts, rights) if a >= b]
        pairs.sort(key=lambda pair: hashlib.sha256(f"{pair}".encode()).digest())
        for a, b in pairs[:QUESTIONS_A_LEVEL]:
            text, answer = f"{a}{symbol}{b}", str(OPERATIONS[symbol](a, b))
            yield f"arithmetic {text}", {"question": text, "answer": answer, "level": level}
