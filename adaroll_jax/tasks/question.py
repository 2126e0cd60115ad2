"""A question, as every source gives it."""

from dataclasses import dataclass

from adaroll_jax.model.chat import Turn


@dataclass(frozen=True)
class Question:
    text: str
    answer: str  # the final answer alone, as written
    origin: str  # where to find it, for messages: "train.jsonl line 12"
    level: int | None = None  # its difficulty, where the source grades it
    earlier_turns: tuple[Turn, ...] = ()  # of a chat that ends in this question
    number: int | None = None  # its row's place in its file or split, from 0
