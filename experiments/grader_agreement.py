"""The grader against public labels, with every disagreement: a table of docs/measurements.md.

    python experiments/grader_agreement.py example_model_solutions.jsonl math500.jsonl

docs/architecture.md says where the public files are.
"""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

from adaroll_jax import Data
from adaroll_jax.rewards.maths import MathsGrader

SHIFTS = range(1, 21)  # each solution meets the answers of the next 20 rows
Case = tuple[str, str, bool, str]  # response, answer, the label, and how to show the response


def report(name: str, cases: Iterable[Case]) -> None:
    grader = MathsGrader(Data())
    started = [
        (grader.compare(given, answer), label, shown) for given, answer, label, shown in cases
    ]
    graded = [(pending.wait(), label, shown) for pending, label, shown in started]
    wrong = [shown for grade, label, shown in graded if grade.value != label]
    late = sum(grade.timed_out for grade, *_ in graded)
    print(f"{name}: {len(wrong)} of {len(graded):,} disagree, {late} timed out")
    for shown in wrong:
        print(f"    {shown}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares the grader with public labels.")
    parser.add_argument("gsm8k", type=Path, help="GSM8K's example_model_solutions.jsonl")
    parser.add_argument("math500", type=Path, help="MATH-500, as JSON Lines")
    arguments = parser.parse_args()
    gsm8k, math = (
        list(map(json.loads, path.read_bytes().splitlines()))
        for path in (arguments.gsm8k, arguments.math500)
    )

    report(
        "GSM8K's model answers, against is_correct",
        (
            (x["solution"], row["ground_truth"].rpartition("A:")[2], x["is_correct"], x["solution"])
            for row in gsm8k
            for x in row.values()
            if isinstance(x, dict)
        ),
    )
    report(
        "MATH-500's solutions, against their own answer",
        ((row["solution"], row["answer"], True, row["answer"]) for row in math),
    )
    pairs = (pair for k in SHIFTS for pair in zip(math, math[k:] + math[:k], strict=True))
    report(
        "MATH-500's solutions, against an answer with other text",
        (
            (row["solution"], other["answer"], False, f"{row['answer']}   |   {other['answer']}")
            for row, other in pairs
            if row["answer"] != other["answer"]
        ),
    )


if __name__ == "__main__":
    main()
