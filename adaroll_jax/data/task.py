"""Questions with their tokenised prompts."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from adaroll_jax.base.errors import InputError, warn_of
from adaroll_jax.base.thinking import is_thinking
from adaroll_jax.data.question import Question
from adaroll_jax.data.rendering import Renderer
from adaroll_jax.data.settings import Data
from adaroll_jax.episodes.rules import Rules
from adaroll_jax.model.tokenizer import Tokenizer

_MARK = re.compile(r"\\boxed|<answer>|####")


@dataclass(frozen=True)
class Task:
    """Questions, each with the tokens of its prompt, and what answers the model's replies."""

    questions: list[Question]
    prompts: list[list[int]]  # one for each question
    rules: Rules | None = None  # the tools and the environment

    @classmethod
    def of_all(
        cls, questions: list[Question], tokenizer: Tokenizer, data: Data, rules: Rules | None = None
    ) -> Self:
        """Each question also learns what its prompt asks for, and how that ends."""
        if rules:
            for question in questions:
                _check_tools_can_be_called(question, rules)
        prompts = Renderer(tokenizer, data, rules.schemas if rules else ()).prompts(questions)
        is_tiny = tokenizer.is_of_bytes

        def as_asked(q: Question, ids: list[int]) -> Question:
            systems = [x.content for x in q.earlier_turns if x.role == "system"]
            instructions = [data.prompt, q.text, *(systems or [data.system_prompt or ""])]
            return replace(
                q,
                is_tinys=q.is_tinys and is_tiny,
                asks_for_a_mark=any(map(_MARK.search, instructions)),
                opens_thinking=tokenizer.opens_thinking(ids) or is_thinking(q.started_reply),
            )

        return cls(list(map(as_asked, questions, prompts)), prompts, rules)

    @classmethod
    def encode(
        cls, questions: list[Question], tokenizer: Tokenizer, data: Data, rules: Rules | None = None
    ) -> Self:
        """Leaves out, and names, the questions whose prompt is over the limit."""
        task = cls.of_all(questions, tokenizer, data, rules)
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
        warn_of(too_long, f"Left out %d questions with prompts over {limit}")
        return task.select(i for i, n in enumerate(lengths) if n <= data.max_prompt_tokens)

    def __len__(self) -> int:
        return len(self.questions)

    def select(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        questions = [self.questions[i] for i in indices]
        return type(self)(questions, [self.prompts[i] for i in indices], self.rules)


def _check_tools_can_be_called(question: Question, rules: Rules) -> None:
    for schema in question.template_kwargs.get("tools", ()):
        if (name := schema["function"]["name"]) not in rules.tools:
            raise InputError(
                f"{question.origin} offers the tool {name!r}, which is not one of the run's. Pass "
                "that tool too, or add the row's column of tools to Data.ignore_columns."
            )
