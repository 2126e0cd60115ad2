"""Generated arithmetic of graded difficulty."""

import hashlib
import itertools
import operator

from adaroll_jax.tasks.question import Question

QUESTIONS_A_LEVEL = 1000
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# From easy to hard: the left operands, the operation and the right operands.
LEVELS = {
    1: (range(10, 210), "+", range(2)),
    2: (range(10, 200), "+", range(2, 8)),
    3: (range(10, 200), "-", range(1, 7)),
    4: (range(10, 50), "+", range(10, 50)),
    5: (range(10, 40), "*", range(10, 40)),
}


def arithmetic_questions() -> list[Question]:
    """The same distinct questions on every call.

    The larger operand comes first, so that no question is a held-out one with its operands swapped.
    """
    questions = []
    for level, (lefts, symbol, rights) in LEVELS.items():
        pairs = [(a, b) for a, b in itertools.product(lefts, rights) if a >= b]
        pairs.sort(key=lambda pair: hashlib.sha256(f"{pair}".encode()).digest())
        for a, b in pairs[:QUESTIONS_A_LEVEL]:
            answer = str(_OPERATIONS[symbol](a, b))
            questions.append(
                Question(f"{a}{symbol}{b}", answer, f"arithmetic {a}{symbol}{b}", level)
            )
    return questions
