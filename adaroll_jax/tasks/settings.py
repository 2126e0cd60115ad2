"""Which questions are asked, and how answers are graded."""

import re
from dataclasses import dataclass

from adaroll_jax.checks import Settings

ARITHMETIC = "arithmetic"
QUESTION = "{question}"


@dataclass(frozen=True, kw_only=True)
class Data(Settings):
    source: str = ARITHMETIC  # a hub name, a file, or "arithmetic": generated
    eval_source: str | None = None  # None: the source's test split, or else a part of it
    eval_size: int = 256  # the most held-out questions that are evaluated
    prompt: str = QUESTION  # the text around a question; other braces are left as they are
    chat: bool = True  # put the prompt in the model's chat template, if it has one
    max_prompt_tokens: int = 512  # questions with a longer prompt are left out, with a warning
    reward: str | None = None  # "module:function"; None: the maths grader
    question_column: str | None = None  # None: found by its usual names
    answer_column: str | None = None
    grading_seconds: float = 5.0  # an answer that algebra cannot settle in this time is wrong
    grading_workers: int = 2  # processes, started only if an answer needs algebra

    def check(self) -> None:
        self.require("source", bool(self.source.strip()), "a hub name, a file or 'arithmetic'")
        self.require("eval_source", self.eval_source != "", "a hub name, a file or None")
        self.require_at_least(1, "eval_size", "max_prompt_tokens", "grading_workers")
        self.require(
            "grading_seconds", 0 < self.grading_seconds <= 3600, "above 0, and at most 3600"
        )
        for name in ("question_column", "answer_column"):
            self.require(name, getattr(self, name) != "", "a column's name or None")
        self.require("prompt", QUESTION in self.prompt, f"text that holds {QUESTION}")
        # In quotes, \boxed and \frac start with a backspace and a form feed, and \text with a tab.
        self.require(
            "prompt",
            not re.search("[\a\b\f\v]|\t(ext|imes)|\right", self.prompt),
            "free of control characters (double each backslash, as in \\\\boxed{})",
        )
        if self.reward is not None:
            parts = self.reward.split(":")
            self.require("reward", len(parts) == 2 and all(parts), "'module:function' or None")
