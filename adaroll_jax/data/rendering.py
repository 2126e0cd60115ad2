"""Writes questions and their chats as the model is given them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from adaroll_jax.base.errors import InputError, warn_of
from adaroll_jax.data.identity import as_json
from adaroll_jax.data.question import Question
from adaroll_jax.data.settings import RowSettings, filled
from adaroll_jax.model.chat import Turn, system_message
from adaroll_jax.model.dialogue import Dialogue
from adaroll_jax.model.tokenizer import Tokenizer


class Renderer:
    """The settings may hold control tokens. In a row they stay text, unless the settings say so.

    `schemas` are those of the run's tools, which a row's own replace.
    """

    def __init__(
        self, tokenizer: Tokenizer, data: RowSettings, schemas: Sequence[dict[str, Any]] = ()
    ) -> None:
        self.tokenizer, self.data, self.schemas = tokenizer, data, schemas
        self.has_template = data.chat and tokenizer.chat_template is not None
        self._dialogues: dict[str, Dialogue] = {}
        self._escaped: dict[str, None] = {}  # the origins of the rows that held a control token

    def dialogue(self, question: Question) -> Dialogue:
        variables = self.literal(dict(question.template_kwargs), question.origin)
        key = json.dumps(variables, default=as_json) if variables else ""
        if key not in self._dialogues:
            schemas = variables.pop("tools", self.schemas)
            variables = self.data.chat_template_kwargs | variables
            template = self.tokenizer.template(variables) if self.data.chat else None
            self._dialogues[key] = Dialogue(self.tokenizer, template, schemas)
        return self._dialogues[key]

    def text(self, question: Question, *, finished: bool = False) -> str:
        """Up to where the next reply begins. A chat that is `finished` awaits none."""
        try:
            dialogue = self.dialogue(question)
            turns = self._turns(question, dialogue)
            started = self.literal(question.started_reply, question.origin)
            text = dialogue.whole(turns) if finished else dialogue.prompt(turns, started)
        except InputError as error:
            raise InputError(f"{question.origin}: {error}") from None
        later_systems = (x.content.strip() for x in turns[1:] if x.role == "system")
        if not self.data.as_written and any(content not in text for content in later_systems):
            raise InputError(
                f"{question.origin} has a system message after its first message, which the "
                "model's chat template leaves out. Join it to the first."
            )
        return text

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        warn_of(
            list(self._escaped),
            "%d rows hold a control token of the model's, which is read as plain text. If they are "
            "meant to, set Data.control_tokens = True",
        )
        self._escaped.clear()
        # A template writes its own BOS.
        return self.tokenizer.encode(texts, add_special_tokens=not self.has_template)

    def prompts(self, questions: Sequence[Question]) -> list[list[int]]:
        may_be_rendered = len(questions) > 1 and not (
            self.data.control_tokens or self.data.as_written
        )
        if may_be_rendered and all(self.tokenizer.starts_with_control(q.text) for q in questions):
            raise InputError(
                f"{questions[0].origin} and every other row start with a control token, as a chat "
                "does that is already rendered. For such rows, set Data.control_tokens = True and "
                "Data.chat = False. To ask them as plain text, set Data.as_written = True."
            )
        return self.encode(list(map(self.text, questions)))

    def reply(self, question: Question, text: str) -> list[int]:
        """The tokens that the model would sample to give this reply, and then stop."""
        literal = self.literal(text, question.origin)
        # SentencePiece starts a text with a space, so a chat's reply is encoded in its place.
        before = self.text(question) if self.has_template else ""
        texts = [before, before + literal]
        prompt, whole = self.tokenizer.encode(texts, add_special_tokens=False)
        is_apart = whole[: len(prompt)] == prompt  # or else a token spans the two
        tokens = whole[len(prompt) :] if is_apart else self.tokenizer.encode_piece(literal)
        return [*tokens, self.dialogue(question).end_of_reply]

    def system_message(self, question: Question) -> str:
        """Some templates read it again at each turn of an episode."""
        return system_message(self._turns(question, self.dialogue(question)))

    def literal(self, value: Any, origin: str) -> Any:
        """A row's text, or each text inside its tool call."""
        if isinstance(value, Mapping):
            return {self.literal(k, origin): self.literal(x, origin) for k, x in value.items()}
        if isinstance(value, list | tuple):
            return [self.literal(item, origin) for item in value]
        if not isinstance(value, str) or self.data.control_tokens:
            return value
        if (plain := self.tokenizer.as_plain_text(value)) != value:
            self._escaped[origin] = None
        return plain

    def _turns(self, question: Question, dialogue: Dialogue) -> list[Turn]:
        def as_shown(turns: Sequence[Turn]) -> list[Turn]:
            return dialogue.as_shown([Turn(*self.literal(x, question.origin)) for x in turns])

        texts = self.literal(dict(question.fields, question=question.text), question.origin)
        asked = Turn("user", filled(self.data.prompt, texts))
        turns = [*as_shown(question.earlier_turns), asked, *as_shown(question.later_turns)]
        return dialogue.introduced(turns, self.data.system_prompt)
