"""A question, as every source gives it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from adaroll_jax.model.chat import Turn


@dataclass(frozen=True)
class Question:
    """What is asked in one row, with all that its rewards need."""

    text: str
    answer: str  # the final answer alone, as written; may be empty under a user's reward
    origin: str  # where to find it, for messages: "train.jsonl line 12"
    level: int | None = None  # its difficulty, where the source grades it
    earlier_turns: tuple[Turn, ...] = ()  # of a chat that ends in this question
    number: int | None = None  # its row's index in its file or split
    fields: tuple[tuple[str, str], ...] = ()  # the other columns that `Data.prompt` names, as text
    started_reply: str = ""  # which the model continues
    later_turns: tuple[Turn, ...] = ()  # calls that followed the question, and their results
    bare_text: str = ""  # before its context or its choices were added, if they were
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # with the row's own "tools"
    other_answers: tuple[str, ...] = ()  # any of which is right too
    # The next three tell the grader how it was asked.
    may_be_scraps: bool = False  # as the built-in model's replies to the built-in task are
    asks_for_a_mark: bool = False  # such as a box
    opens_thinking: bool = False  # the prompt ends inside the model's thinking
    # The rest are kept only for a user's reward.
    row: Mapping[str, Any] | None = None  # whole and untouched
    prompt: Any = None  # the row's question as it stands there: text, or messages
    from_file: bool = False  # or from a hub; False for rows in memory
    needs_answer: bool = True  # whether a reward is given `answer`
    is_episode: bool = False  # of an environment, whose rows may share a prompt and yet differ
