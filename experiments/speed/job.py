"""What the benchmark and its worker processes share.

A worker takes one step for each line on its standard input, and answers with a line of JSON.
"""

import collections
import json
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

ANSWER = "STEP "  # marks a worker's answer among whatever its libraries print
LEARNING_RATE = 1e-6
PHASES = ("prefill", "decode", "grading", "allocation", "update")


@dataclass(frozen=True)
class Job:
    """One entrant of a race. The defaults are the standard step."""

    model: str  # a folder
    pool: list[dict[str, str]]  # question and answer, in the order that they are trained on
    steps: int
    dtype: str
    worker: str = "adaroll"  # or "trl"
    questions: int = 4
    group_size: int = 8
    new_tokens: int = 64
    micro_batch: int | None = 4
    teacher: str | None = None  # a folder. It takes the place of the reward.
    strategy: str = "uniform"  # this and the next are for our trainer alone
    slots: int = 32
    checkout: str | None = None  # whose worker and trainer run, if not this one's

    @property
    def rows(self) -> list[dict[str, str]]:
        return self.pool[: self.questions * self.steps]

    @classmethod
    def given(cls) -> Self:
        return cls(**json.loads(Path(sys.argv[1]).read_text()))


def peak_memory() -> int:
    """This process's, in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Baton:
    """Times a worker's steps, and holds it still while another worker takes its turn."""

    def __init__(self) -> None:
        self._began: float | None = None

    def take(self) -> None:
        if self._began is None:
            print("\n" + ANSWER + "{}", flush=True)  # it is ready
        if not sys.stdin.readline():
            raise SystemExit
        self._began = time.perf_counter()

    def hand_back(self, **figures: Any) -> None:
        measured = {"seconds": time.perf_counter() - (self._began or 0), "peak": peak_memory()}
        print("\n" + ANSWER + json.dumps(measured | figures), flush=True)


class MixedRewards:
    """A question's one success is its 2nd to 7th answer, so every group of 8 is mixed."""

    def __init__(self, job: Job) -> None:
        self._success_at = {row["answer"]: 2 + n * 5 % 6 for n, row in enumerate(job.rows)}
        self._seen = collections.Counter[str]()

    def __call__(self, answer: str) -> float:
        self._seen[answer] += 1
        return float(self._seen[answer] == self._success_at[answer])
