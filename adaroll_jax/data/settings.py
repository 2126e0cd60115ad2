"""Which rows are read, and how they are put to the model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from adaroll_jax.base.settings import AS_TUPLE, Name, Options, Settings, satisfying

ARITHMETIC = "arithmetic"
QUESTION = "{question}"
# Braces straight after a LaTeX command, as in \boxed{answer}, are the command's own.
_PLACEHOLDER = re.compile(r"\\[a-zA-Z]+(?:\{(?!question\})[^{}]*\})+|\{([^\W\d][\w .-]*)\}")

# In quotes, \boxed and \frac start with a backspace and a form feed, and \text with a tab.
PromptText = Annotated[
    str,
    satisfying(
        lambda text: not re.search("[\a\b\f\v]|\t(ext|imes)|\right", text),
        "free of control characters (double each backslash, as in \\\\boxed{})",
    ),
]
NamedSources = Annotated[dict[Name, Name], Field(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class RowSettings(Settings):
    """The part of `Data` that says which rows are read, and how they are put to the model."""

    source: Name = ARITHMETIC  # a hub name, a file, "python:module:name", or "arithmetic"
    # None: the source's test split, or else a part of the source.
    eval_source: Name | NamedSources | None = field(default=None, hash=False)
    eval_size: PositiveInt = 256  # the most questions of a held-out set that are evaluated
    prompt: PromptText = QUESTION  # text with {question}, or columns' names, in braces
    system_prompt: PromptText | None = None  # for rows that have no system message of their own
    chat: bool = True  # put the prompt in the model's chat template, if it has one
    chat_template_kwargs: Options = field(default_factory=dict, hash=False)
    max_prompt_tokens: PositiveInt = 512  # longer prompts are left out, with a warning
    control_tokens: bool = False  # read text such as <|im_end|> in a row as that token
    encoding: Name | None = None  # of text files; None: UTF-8 or UTF-16
    question_column: Name | None = None  # None: found by its usual names
    answer_column: Name | None = None
    # Columns, and fields of messages, that play no part in a chat. Rewards still get them.
    ignore_columns: Annotated[tuple[Name, ...], AS_TUPLE] = ()
    as_written: bool = False  # trust a row that a spreadsheet or a lost backslash may have changed
    answer_lists: Literal["any", "all"] | None = None  # which entries of a listed answer to give

    def check(self) -> None:
        wanted = f"text that holds {QUESTION}, or a column's name in braces"
        self.require("prompt", bool(placeholders(self.prompt)), wanted)


def placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(template))))


def filled(template: str, texts: Mapping[str, str]) -> str:
    """In one pass, so that braces in a row stay text. Names that `texts` lacks stay as they are."""
    return _PLACEHOLDER.sub(lambda found: texts.get(found[1], found[0]), template)
