"""Questions with their tokenised prompts."""

import hashlib
import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from adaroll_jax.checks import InputError, some_of
from adaroll_jax.model.tokenizer import Tokenizer
from adaroll_jax.tasks.question import Question
from adaroll_jax.tasks.settings import QUESTION, Data

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    questions: list[Question]
    prompts: list[list[int]]  # one for each question

    @classmethod
    def encode(cls, questions: list[Question], tokenizer: Tokenizer, data: Data) -> Self:
        """Leaves out, and names, the questions whose prompt is over the limit."""
        texts = [data.prompt.replace(QUESTION, question.text) for question in questions]
        earlier = [question.earlier_turns for question in questions]
        task = cls(questions, tokenizer.encode_prompts(texts, chat=data.chat, earlier=earlier))
        lengths = list(map(len, task.prompts))
        limit = f"Data.max_prompt_tokens = {data.max_prompt_tokens}"
        if min(lengths, default=0) > data.max_prompt_tokens:
            raise InputError(
                f"every prompt is longer than {limit}: raise it to {max(lengths)} to keep them all"
            )
        too_long = [
            f"{question.origin} ({length} tokens)"
            for question, length in zip(questions, lengths, strict=True)
            if length > data.max_prompt_tokens
        ]
        if too_long:
            logger.warning(
                "Left out %d questions with prompts over %s: %s",
                *(len(too_long), limit, some_of(too_long)),
            )
        return task.select(i for i, n in enumerate(lengths) if n <= data.max_prompt_tokens)

    def __len__(self) -> int:
        return len(self.questions)

    def select(self, places: Iterable[int]) -> Self:
        places = list(places)
        return type(self)([self.questions[i] for i in places], [self.prompts[i] for i in places])

    def fingerprint(self) -> str:
        """Changes if any prompt or answer does, or their order."""
        answers = [question.answer for question in self.questions]
        return hashlib.sha256(json.dumps([self.prompts, answers]).encode()).hexdigest()
