"""Which questions are asked, and how answers are graded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from adaroll_jax.base.settings import AS_TUPLE, Name, Options, Reference, Settings, satisfying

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
NamedRewards = Annotated[dict[Name, Reference], Field(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class Data(Settings):
    """Which questions are asked, how they are put to the model, and how replies are scored."""

    source: Name = ARITHMETIC  # a hub name, a file, "python:module:name", or "arithmetic"
    # None: the source's test split, or else a part of the source.
    eval_source: Name | NamedSources | None = field(default=None, hash=False)
    eval_size: PositiveInt = 256  # the most questions of a held-out set that are evaluated
    prompt: PromptText = QUESTION  # text with {question}, or columns' names, in braces
    system_prompt: PromptText | None = None  # for rows that have no system message of their own
    chat: bool = True  # put the prompt in the model's chat template, if it has one
    chat_template_kwargs: Options = field(default_factory=dict, hash=False)
    max_prompt_tokens: PositiveInt = 512  # longer prompts are left out, with a warning
    reward: Reference | NamedRewards | None = field(default=None, hash=False)  # None: maths
    # By name, and 1 if left out; or a list in the rewards' order, which `make_rewards` names.
    reward_weights: dict[Name, float] | list[float] = field(default_factory=dict, hash=False)
    success: Name | None = None  # the reward that must reach 1; None: the evident one, if any
    reward_seconds: PositiveFloat | None = None  # for one call of a user's reward; None: 60
    # Calls that run at once, in threads. None: plain ones run in the main thread, one at a time.
    reward_workers: Annotated[int, Field(ge=0, le=4096)] | None = None
    reward_lag: NonNegativeInt = 0  # later rollouts that finish before the allocator hears of one
    tools: Annotated[tuple[Reference, ...], AS_TUPLE] = ()  # functions that the model may call
    environment: Reference | None = None  # a class whose instances are episodes
    turn_seconds: PositiveFloat = 60.0  # the deadline of a tool, or of an environment's step
    # The environment's, for an episode that a limit ends. None: the batch's worst, and at most 0.
    unfinished_reward: float | None = None
    control_tokens: bool = False  # read text such as <|im_end|> in a row as that token
    encoding: Name | None = None  # of text files; None: UTF-8 or UTF-16
    question_column: Name | None = None  # None: found by its usual names
    answer_column: Name | None = None
    # Columns, and fields of messages, that play no part in a chat. Rewards still get them.
    ignore_columns: Annotated[tuple[Name, ...], AS_TUPLE] = ()
    as_written: bool = False  # trust a row that a spreadsheet or a lost backslash may have changed
    answer_lists: Literal["any", "all"] | None = None  # which entries of a listed answer to give
    # An answer that algebra cannot settle in this time is wrong.
    grading_seconds: Annotated[float, Field(gt=0, le=3600)] = 5.0
    grading_workers: PositiveInt = 2  # processes, started only if an answer needs algebra
    strict_grading: bool = False  # the maths grader reads only a marked answer

    def check(self) -> None:
        wanted = f"text that holds {QUESTION}, or a column's name in braces"
        self.require("prompt", bool(placeholders(self.prompt)), wanted)


def placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(template))))


def filled(template: str, texts: Mapping[str, str]) -> str:
    """In one pass, so that braces in a row stay text. Names that `texts` lacks stay as they are."""
    return _PLACEHOLDER.sub(lambda found: texts.get(found[1], found[0]), template)
