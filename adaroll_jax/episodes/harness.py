"""What answers a reply: the tools that it calls, or else the environment, or else nothing."""

import functools
import logging
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from adaroll_jax.base.errors import InputError, ToolError
from adaroll_jax.data.question import Question
from adaroll_jax.episodes.environment import Environment, close
from adaroll_jax.episodes.settings import EpisodeSettings
from adaroll_jax.episodes.tool import Tool, result_as_text
from adaroll_jax.model.call_format import Call, CallFormat
from adaroll_jax.model.chat import Turn
from adaroll_jax.rewards.calls import Calls, Overdue
from adaroll_jax.rewards.protocol import FORFEIT

logger = logging.getLogger(__name__)

UNFINISHED = "unfinished_episodes"  # which a limit ended
COUNTED = (
    UNFINISHED,
    "tool_calls",
    "malformed_calls",
    "unknown_tools",
    "tool_errors",
    "tool_timeouts",
)
MAKING_SECONDS = 60  # how long a run that ends waits for the instances that are still being made


class Answer(NamedTuple):
    """What follows a reply. With no turns, the episode is over."""

    turns: Sequence[Turn] = ()
    reward: float = 0.0  # the environment's; NaN if its step passed the deadline
    events: Sequence[str] = ()  # names from COUNTED, once for each time
    success: float = math.nan  # if the environment gave that apart


class Harness:
    """A run's tools and environment. Their code runs in `calls`, under a deadline."""

    def __init__(
        self, tools: Sequence[Any], environment: Any | None, settings: EpisodeSettings, calls: Calls
    ) -> None:
        self.environment = None if environment is None else Environment(environment)
        self.own_tools = {tool.name: tool for tool in map(Tool, tools)}
        methods = list(map(Tool, self.environment.tools)) if self.environment else []
        self.tools = self.own_tools | {tool.name: tool for tool in methods}
        if len(self.tools) < len(tools) + len(methods):
            raise InputError("two tools have the same name, so a call could mean either")
        self.schemas = [tool.schema for tool in self.tools.values()]
        self.open_episodes: set[Episode] = set()
        self.being_made: set[Future[None]] = set()  # each is done once its instance has an owner
        unfinished = settings.unfinished_reward
        self.unfinished_reward = FORFEIT if unfinished is None else unfinished
        self.calls, self._have_raised = calls, set[str]()
        self.start = functools.partial(calls.start, seconds=settings.turn_seconds)

    def close_episodes(self) -> None:
        for episode in list(self.open_episodes):
            episode.close()

    def close(self) -> None:
        """Waits for the threads that are still making an instance, each of which then closes it."""
        self.calls.close()
        self.close_episodes()
        wait(self.being_made.copy(), MAKING_SECONDS)

    def note_failure(self, name: str, error: BaseException) -> None:
        """A tool with a fault of its own would otherwise fail through a whole run in silence."""
        if name not in self._have_raised:
            self._have_raised.add(name)
            logger.warning(
                "The tool %r raised %s (%.200r). The model is told only the type: raise "
                "adaroll_jax.ToolError to tell it more.%s",
                *(name, type(error).__name__, str(error)),
                " Data.reward_workers = 0 calls it in the main thread." * ("thread" in str(error)),
            )


class Episode:
    """One rollout's side of the rules. The user's own episode is made when first needed."""

    def __init__(self, harness: Harness, call_format: CallFormat, question: Question) -> None:
        self._harness, self._format, self._question = harness, call_format, question
        self._made: list[Any] = []  # a thread that was given up may add a second, which is not used
        self._is_closed, self._lock = False, threading.Lock()
        harness.open_episodes.add(self)

    def own(self) -> Any:
        """The user's episode. A thread that asks for it after `close` is given up."""
        if not self._made and self._harness.environment:
            self._make(self._harness.environment)
        with self._lock:
            if self._is_closed:
                raise Overdue
            return next(iter(self._made), None)

    def close(self) -> None:
        with self._lock:
            self._is_closed, made, self._made = True, self._made, []
        self._harness.open_episodes.discard(self)
        for own in made:
            close(own)

    def _make(self, environment: Environment) -> None:
        """If the episode is closed meanwhile, this thread closes what it has made."""
        making = Future[None]()
        self._harness.being_made.add(making)  # first, so that `Harness.close` cannot miss it
        try:
            if not self._is_closed:
                own = environment.episode(self._question)
                with self._lock:
                    self._made.append(own)
            if self._is_closed:
                self.close()
        finally:
            self._harness.being_made.discard(making)
            making.set_result(None)

    def read(self, reply: str, opened: bool) -> tuple[Turn, list[Call]]:
        calls = self._format.calls(reply, opened) if self._harness.tools else []
        return self._format.turn(reply, calls), calls

    def answer(self, reply: str, calls: list[Call]) -> Callable[[], Answer]:
        """Starts to answer a reply and its `calls`. What is returned waits for it."""
        if calls:
            return functools.partial(self._results, calls, list(map(self._start, calls)))
        environment = self._harness.environment
        assert environment, "without one, a reply that calls nothing ends its episode"

        def step() -> Any:
            if not environment.is_trls:
                return self.own().step(reply)
            return self.own().get_reward() if environment.has_reward else 0

        method = "get_reward" if environment.is_trls else "step"
        started = self._harness.start(step, getattr(environment.make, method, step))
        return functools.partial(self._stepped, environment, started)

    def _stepped(self, environment: Environment, step: Callable[[], Any]) -> Answer:
        try:
            outcome = environment.outcome(step, self._question.origin)
        except Overdue:
            return Answer(reward=math.nan)
        if isinstance(outcome, str):
            return Answer([Turn("user", outcome)])
        return Answer(reward=outcome[0], success=outcome[1])

    def _start(self, call: Call) -> Callable[[], tuple[str, str]]:
        """What is returned gives the text for the model, and the fault to count, if any."""
        tools = self._harness.tools
        if call.fault:
            return lambda: (f"Error: the call is malformed: {call.fault}.", "malformed_calls")
        if call.name not in tools:
            known = f"Error: there is no tool {call.name!r:.80}. The tools are {', '.join(tools)}."
            return lambda: (known, "unknown_tools")
        try:
            arguments = tools[call.name].checked(call.arguments)
        except ValueError as error:
            wrong = f"Error: the arguments of {call.name} are wrong: {error}."
            return lambda: (wrong, "malformed_calls")
        is_own = call.name in self._harness.own_tools
        function = tools[call.name].function if is_own else getattr(self.own(), call.name)
        result = self._harness.start(functools.partial(function, **arguments), function)

        def answered() -> tuple[str, str]:
            try:
                return result_as_text(result()), ""
            except Overdue:
                return f"Error: {call.name} took too long.", "tool_timeouts"
            except ToolError as error:
                return f"Error: {error}", "tool_errors"
            except (Exception, SystemExit) as error:  # whose text may quote a key or a path
                self._harness.note_failure(call.name, error)
                return f"Error: {call.name} raised {type(error).__name__}.", "tool_errors"

        return answered

    def _results(self, calls: list[Call], started: list[Callable[[], tuple[str, str]]]) -> Answer:
        texts, faults = zip(*(answered() for answered in started), strict=True)
        events = ["tool_calls"] * len(texts) + list(filter(None, faults))
        turns = [Turn("tool", text, {"name": x.name}) for x, text in zip(calls, texts, strict=True)]
        return Answer(turns, events=events)
