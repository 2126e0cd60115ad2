"""Questions with their tokenised prompts, and all that answers and scores the model's replies."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from adaroll_jax.agents.agent import Agent
from adaroll_jax.agents.prompter import Prompter
from adaroll_jax.base.errors import InputError, warn_of
from adaroll_jax.base.thinking import is_thinking
from adaroll_jax.data.question import Question
from adaroll_jax.data.rendering import Renderer
from adaroll_jax.data.settings import RowSettings
from adaroll_jax.episodes.harness import Harness
from adaroll_jax.model.tokenizer import Tokenizer
from adaroll_jax.rewards.scoring import Rewards
from adaroll_jax.rewards.settings import RewardSettings

_MARK = re.compile(r"\\boxed|<answer>|####")


@dataclass(frozen=True)
class Task:
    """`close` ends the workers of its rewards and tools, and any episode that is still open."""

    questions: list[Question]
    prompts: list[list[int]]  # one for each question
    renderer: Renderer  # which also writes an episode's later turns
    harness: Harness | None  # the tools and the environment
    rewards: Rewards
    agent: Agent | None = None  # which writes its own prompts, so these serve only a warm start

    @classmethod
    def of_all(
        cls,
        questions: list[Question],
        tokenizer: Tokenizer,
        data: RowSettings,
        harness: Harness | None = None,
        rewards: Rewards | None = None,
        agent: Agent | None = None,
    ) -> Self:
        """Each question also learns what its prompt asks for, and how that ends.

        Without `rewards`, only the replies' text is wanted, and none gets a grade.
        """
        if not rewards or (rewards.only_report and not any(x.answer for x in questions)):
            rewards = Rewards({}, RewardSettings(), only_report=True)
        if harness:
            for question in questions:
                _check_tools_can_be_called(question, harness)
        renderer = Renderer(tokenizer, data, harness.schemas if harness else ())
        prompts, is_tiny = renderer.prompts(questions), tokenizer.is_of_bytes

        def as_asked(q: Question, ids: list[int]) -> Question:
            systems = [x.content for x in q.earlier_turns if x.role == "system"]
            instructions = [data.prompt, q.text, *(systems or [data.system_prompt or ""])]
            return replace(
                q,
                may_be_scraps=q.may_be_scraps and is_tiny,
                asks_for_a_mark=not agent and any(map(_MARK.search, instructions)),
                opens_thinking=tokenizer.opens_thinking(ids) or is_thinking(q.started_reply),
            )

        asked = list(map(as_asked, questions, prompts))
        return cls(asked, prompts, renderer, harness, rewards, agent)

    def within_limit(self) -> Self:
        """Leaves out, and names, the questions whose prompt is too long."""
        if self.agent:
            return self
        lengths, most = list(map(len, self.prompts)), self.renderer.data.max_prompt_tokens
        limit = f"Data.max_prompt_tokens = {most}"
        if min(lengths, default=0) > most:
            raise InputError(
                f"every prompt is longer than {limit}: raise it to {max(lengths)} to keep them all"
            )
        too_long = [
            f"{question.origin} ({length} tokens)"
            for question, length in zip(self.questions, lengths, strict=True)
            if length > most
        ]
        warn_of(too_long, f"Left out %d questions with prompts over {limit}")
        return self.select(i for i, length in enumerate(lengths) if length <= most)

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.renderer.tokenizer, self.renderer.data)

    def __len__(self) -> int:
        return len(self.questions)

    def select(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        questions = [self.questions[i] for i in indices]
        return replace(self, questions=questions, prompts=[self.prompts[i] for i in indices])

    def close(self) -> None:
        self.rewards.close()
        if self.harness:
            self.harness.close()
        if self.agent:
            self.agent.close()


def _check_tools_can_be_called(question: Question, harness: Harness) -> None:
    for schema in question.template_kwargs.get("tools", ()):
        if (name := schema["function"]["name"]) not in harness.tools:
            raise InputError(
                f"{question.origin} offers the tool {name!r}, which is not one of the run's. Pass "
                "that tool too, or add the row's column of tools to Data.ignore_columns."
            )
