"""Which arguments a user's reward function takes, read from the names of its parameters."""

import inspect
from collections.abc import Container, Sequence
from typing import Any

from adaroll_jax.base.errors import InputError, check_name
from adaroll_jax.data.layouts import ANY_ANSWER_NAME
from adaroll_jax.data.question import Question
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.model.chat import Turn
from adaroll_jax.rewards.protocol import TrainerState

Arguments = tuple[list[Any], dict[str, Any]]  # by position, and by name

FOR_A_REPLY = ("response", "prompt", "row")
FOR_A_BATCH = (
    *("completions", "prompts", "completion_ids"),
    *("trainer_state", "log_extra", "log_metric"),
)
_ANSWER_NAMES = ANY_ANSWER_NAME | {"expected", "reference"}


class Signature:
    """A function takes a batch as TRL gives it, or a reply and a row's columns by name.

    A function of two parameters is a *pair*. Its first gets the response. Its second gets the
    column of that name, or the row's final answer as text if it has one of an answer's usual names.
    """

    def __init__(
        self, name: str, function: Any, answer_column: str | None, turns: bool, environment: bool
    ) -> None:
        """`turns` and `environment` say whether the run has episodes, and an environment."""
        self.name, self._answer_column = name, answer_column
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            raise InputError(
                f"The reward {name!r} must be a function of (response, answer), or of a row's "
                f"columns, not {function!r:.80}"
            ) from None
        named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        self._takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters)
        self.takes_batches = any(x.name in ("completions", "completion_ids") for x in named)
        for_a_reply = (*FOR_A_REPLY, "transcript") if turns else FOR_A_REPLY
        self.takes_environments = environment and (
            (self._takes_any and self.takes_batches)
            or any(x.name in ("environment", "environments") for x in named)
        )
        self.takes_batches |= environment and any(x.name == "environments" for x in named)
        self._supplied: tuple[str, ...] = FOR_A_BATCH if self.takes_batches else for_a_reply
        self._supplied += ("environment", "environments") * environment
        self._first_two: list[str] = []
        self._second = None if self.takes_batches else self._second_of_pair(parameters)
        named = named[2:] if self._second else named
        if not self._first_two and self._second:  # a decorator's (*args, **kwargs)
            self._takes_any = False
        self._bound = set(getattr(function, "keywords", ()))  # by a partial
        self._named = [x.name for x in named]
        self._required = [x.name for x in named if x.default is x.empty]
        self._positional = [x.name for x in named if x.kind == x.POSITIONAL_ONLY]

    def answer_parameter(self, columns: Container[str], *, from_file: bool) -> str | None:
        """The parameter that gets the final answer, if one does for rows with these columns."""
        if self._second not in columns:
            return self._second if self._second in _ANSWER_NAMES else None
        # A file's answer column may hold working, as GSM8K's does.
        is_extracted = from_file or self._answer_column not in (None, "answer")
        return "answer" if self._second == "answer" and is_extracted else None

    def may_read(self, column: str) -> bool:
        return self._takes_any or bool({"row", column} & {*self._named, self._second})

    def check_rows(self, questions: Sequence[Question]) -> None:
        """Refuses a parameter that some row cannot fill."""
        needed = [name for name in self._required if name not in self._supplied]
        columns = {name for question in questions for name in question.row or ()}
        if self._second and not self.answer_parameter(columns, from_file=questions[0].from_file):
            needed.append(self._second)
        first = self._first_two[0] if self._second and self._first_two else "response"
        if first != "response" and first in columns:
            raise InputError(
                f"The reward {self.name!r} could mean its first parameter, {first!r}, as the "
                "response or as that column. Give it a parameter named 'response'."
            )
        for name in needed:
            if lacking := next((q for q in questions if name not in (q.row or ())), None):
                known = dict.fromkeys([*self._supplied, *map(str, lacking.row or ())])
                what = f"{lacking.origin} has no column {name!r}, which the reward {self.name!r}"
                check_name(f"{what} takes. A parameter", name, known)

    def arguments(self, rollouts: Sequence[Rollout], state: TrainerState) -> Arguments:
        """For one call, which has one reply unless the function takes batches."""
        return (
            self._for_batch(rollouts, state) if self.takes_batches else self._for_reply(*rollouts)
        )

    def _for_reply(self, rollout: Rollout) -> Arguments:
        question = rollout.question
        row = copied(dict(question.row or {}))
        prompt = copied(question.prompt)
        offered = row | {"response": rollout.answer, "prompt": prompt, "row": row}
        if rollout.transcript:
            offered["transcript"] = [turn.as_text() for turn in rollout.transcript]
        if self.takes_environments and rollout.environment:
            offered["environment"] = rollout.environment()
        if self._second is None:
            return self._select(offered)
        by_answer = self.answer_parameter(row, from_file=question.from_file)
        for name in self._first_two:
            offered.pop(name, None)
        second = question.answer if by_answer else row[self._second]
        return [rollout.answer, second], self._select(offered)[1]

    def _for_batch(self, rollouts: Sequence[Rollout], state: TrainerState) -> Arguments:
        """A list for each column. A chat's completion is a list of messages."""
        rows = [copied(dict(rollout.question.row or {})) for rollout in rollouts]
        columns = dict.fromkeys(name for row in rows for name in row)
        if "prompt" not in self._named:
            columns.pop("prompt", None)
        prompts = [copied(rollout.question.prompt) for rollout in rollouts]
        offered: dict[str, Any] = {name: [row.get(name) for row in rows] for name in columns}
        offered |= {
            "prompts": prompts,
            "completions": [
                _as_messages(x) if isinstance(prompt, list) else x.answer
                for x, prompt in zip(rollouts, prompts, strict=True)
            ],
            "completion_ids": [rollout.sequences[-1].tokens.tolist() for rollout in rollouts],
            "trainer_state": state,
            **dict.fromkeys(["log_extra", "log_metric"], lambda *_, **__: None),
        }
        if self.takes_environments:
            offered["environments"] = [x.environment and x.environment() for x in rollouts]
        return self._select(offered)

    def _select(self, offered: dict[str, Any]) -> Arguments:
        leading = [offered.pop(name) for name in self._positional if name in offered]
        return leading, {
            name: value
            for name, value in offered.items()
            if (name in self._named or (self._takes_any and isinstance(name, str)))
            and name not in self._bound
        }

    def _second_of_pair(self, parameters: list[inspect.Parameter]) -> str | None:
        leading = [x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        self._first_two = [x.name for x in leading[:2]]
        if len(leading) < 2:
            return "answer" if any(x.kind == x.VAR_POSITIONAL for x in parameters) else None
        first, second = leading[:2]
        others = [x for x in parameters[2:] if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        is_option = second.default is not second.empty and second.name not in _ANSWER_NAMES
        if (
            first.name in ("answer", "prompt", "row")
            or second.name in self._supplied
            or any(x.default is x.empty or x.name == "response" for x in others)
            or is_option  # such as (response, scale=2)
        ):
            return None
        return second.name


def _as_messages(rollout: Rollout) -> list[dict[str, Any]]:
    return copied(
        [x.as_message() for x in rollout.transcript or [Turn("assistant", rollout.answer)]]
    )


def copied(value: Any) -> Any:
    """A reward may change its arguments, as by popping from a list, and leave the row whole."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return type(value)(map(copied, value)) if type(value) in (list, tuple, set) else value
