"""A question, as every source gives it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    text: str
    answer: str  # the final answer alone, as written
    origin: str  # where to find it, for messages: "train.jsonl line 12"
    level: int | None = None  # its difficulty, where the source grades it
