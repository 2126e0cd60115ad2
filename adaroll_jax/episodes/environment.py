"""A user's environment, held to its contract, and the reward that ends its episodes."""

import contextlib
import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.data.question import Question
from adaroll_jax.data.rollout import Rollout
from adaroll_jax.rewards.calls import awaited
from adaroll_jax.rewards.function import LARGEST_REWARD
from adaroll_jax.rewards.protocol import FORFEIT, Grade, Pending, TrainerState, ready
from adaroll_jax.rewards.signature import copied

logger = logging.getLogger(__name__)

_NO_TOOLS = ("reset", "get_reward", "close")


class Environment:
    """One episode is `make(row)`, with the methods `prompt()` and `step(reply)`.

    Or, as TRL has it, one is `make()`, with `reset(**row)`, tools, and perhaps `get_reward()`.
    """

    takes_batches = blocks = False

    def __init__(self, make: Callable[..., Any]) -> None:
        if not callable(make):
            raise InputError(
                f"environment must be a class whose instances are episodes, not {make!r:.80}"
            )
        self.make, self.is_trls, self.has_reward = make, not _takes_a_row(make), True
        self.tools: list[Callable[..., Any]] = []  # of an instance that is only looked at
        if inspect.iscoroutinefunction(getattr(make, "reset" if self.is_trls else "prompt", None)):
            raise InputError("The environment's prompt must not be async, though its step may be")
        if self.is_trls:
            with _blamed("its first instance"):
                close(own := make())
            names = [name for name, _ in inspect.getmembers(type(own), inspect.isfunction)]
            if "reset" not in names:
                raise InputError("an environment must take a row, or else have a method `reset`")
            self.tools = [getattr(own, x) for x in names if not (x in _NO_TOOLS or x[0] == "_")]
            self.has_reward = "get_reward" in names

    def prompt_for(self, row: Mapping[str, Any], origin: str) -> Any:
        episode, prompt = self._opened(row, origin)
        close(episode)
        return prompt

    def episode(self, question: Question) -> Any:
        """A new one, ready for its first step."""
        episode, prompt = self._opened(question.row or {}, question.origin)
        if prompt != question.prompt:
            close(episode)
            raise InputError(
                f"The environment gave two different prompts for {question.origin}. A row's "
                "rollouts are compared with each other, so its prompt must follow from the row."
            )
        return episode

    def outcome(self, step: Callable[[], Any], origin: str) -> str | tuple[float, float]:
        """What `step` returned: the next turn, or the reward and the success, which may be NaN."""
        with _blamed(origin):
            value = step()
        return read_outcome(value, "The environment's step", "the next turn", origin)

    def start(self, rollouts: Sequence[Rollout], state: TrainerState) -> list[Pending]:
        """As a `Reward`. The value is NaN only where a step passed its deadline."""
        grades = (Grade(x.environment_reward, False, x.environment_success) for x in rollouts)
        return [ready(Grade(FORFEIT, True) if math.isnan(x.value) else x) for x in grades]

    def _opened(self, row: Mapping[str, Any], origin: str) -> tuple[Any, Any]:
        row = copied(dict(row))
        with _blamed(origin), contextlib.ExitStack() as on_failure:
            episode = self.make() if self.is_trls else self.make(row)
            on_failure.callback(close, episode)
            if self.is_trls:
                prompt = _with_observation(row.get("prompt"), episode.reset(**copied(row)))
            else:
                episode.step  # noqa: B018 (so that a missing method shows before any sampling)
                prompt = episode.prompt()
            on_failure.pop_all()
        return episode, prompt


def read_outcome(value: Any, who: str, text: str, origin: str) -> str | tuple[float, float]:
    """Text, or a reward and a success, which may be NaN. `text` says what the text would be."""
    if isinstance(value, str):
        return value
    success = math.nan
    if isinstance(value, Mapping) and value.keys() == {"reward", "success"}:
        if np.ndim(said := value["success"]) or said not in (True, False):
            raise InputError(
                f"{who} returned a dict whose success must be True or False, and was "
                f"{said!r:.80} for {origin}"
            )
        value, success = value["reward"], float(said)
    value = value.item() if getattr(value, "shape", None) == () else value
    if not (isinstance(value, Real) and abs(float(value)) <= LARGEST_REWARD):
        raise InputError(
            f"{who} must return {text} as text, or the reward as a finite number, and returned "
            f"{value!r:.80} for {origin}"
        )
    return float(value), success


def close(episode: Any) -> None:
    """A failure here must not keep the other episodes open, or hide the failure that came first."""
    try:
        awaited(getattr(episode, "close", lambda: None))
    except Exception as error:  # it is the user's code
        logger.warning(
            "The environment's close raised %s (%s)", type(error).__name__, first_line(error)
        )


def _takes_a_row(make: Callable[..., Any]) -> bool:
    """A class whose arguments are all optional is TRL's if it has `reset`, and has no `prompt`."""
    parameters = inspect.signature(make).parameters.values()
    named = (x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    if any(x.default is x.empty for x in named):
        return True
    kind = getattr(make, "func", make)
    return bool(parameters) and (hasattr(kind, "prompt") or not hasattr(kind, "reset"))


def _with_observation(prompt: Any, observation: str | None) -> Any:
    """What `reset` returns is added to the last message, as TRL adds it."""
    if isinstance(prompt, str):
        return prompt + (observation or "")
    *earlier, last = prompt or [{"role": "user", "content": ""}]
    return [*earlier, {**last, "content": last["content"] + observation} if observation else last]


@contextlib.contextmanager
def _blamed(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"The environment raised {type(error).__name__} ({first_line(error)}) on {origin}"
        ) from error
